#include "cache/bundle.hpp"

#include <fcntl.h>
#include <fmt/format.h>

#include <limits>
#include <set>
#include <stdexcept>

#include "cache/eviction.hpp"
#include "cache/folder.hpp"
#include "cache/trust.hpp"

namespace jit::cache {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kMagic = "KJITBNDL";
constexpr std::uint32_t kFormat = 1;

[[noreturn]] void refuse(const fs::path& bundle, std::string_view why) {
  throw std::invalid_argument(fmt::format("bundle {}: {}", bundle.string(), why));
}

// Checks a bundle, holding one entry at a time, and calls `visit` with each intact one.
std::size_t walk(const File& file, const std::function<void(const Record&, std::string_view bytes)>& visit) {
  const auto size = static_cast<std::uint64_t>(file.status().st_size);
  std::uint64_t offset = kMagic.size();
  const auto take = [&](std::size_t length) {
    if (length > kMaxEntryBytes) refuse(file.path(), "an entry's length is damaged");
    std::string bytes = offset + length <= size ? file.read(offset, length) : "";
    if (bytes.size() != length) refuse(file.path(), "it is cut short");
    offset += length;
    return bytes;
  };

  if (file.read(0, kMagic.size()) != kMagic) refuse(file.path(), "not a kernjit bundle");
  if (const std::uint32_t format = decode_u32(take(4)); format != kFormat) {
    refuse(file.path(), fmt::format("its format is {}, and this release reads {}", format, kFormat));
  }
  std::size_t count = 0;
  while (const std::uint32_t length = decode_u32(take(4))) {
    ++count;
    const std::string bytes = take(length);
    const std::optional<Record> record = decode(bytes);
    if (!record) refuse(file.path(), fmt::format("entry {} is damaged or of a newer format", count));
    visit(*record, bytes);
  }
  if (decode_u32(take(4)) != count || offset != size) refuse(file.path(), "its end is damaged");
  return count;
}

}  // namespace

std::size_t export_bundle(const fs::path& directory, const fs::path& bundle,
                          std::optional<std::vector<std::string>> keys, const std::optional<Record>& extra) {
  const auto [folders, untrusted] = open_folders(directory, Role::directory);
  std::set<std::string> sorted;
  if (keys) {
    sorted.insert(keys->begin(), keys->end());
  } else {
    for (const Item& item : scan(folders)) sorted.insert(item.key);
  }
  if (extra) sorted.insert(extra->key);

  if (!bundle.has_filename()) refuse(bundle, "not a file's name");
  // The rename would replace a device or a link, not write through it.
  const fs::file_status old = fs::symlink_status(bundle);
  if (fs::exists(old) && !fs::is_regular_file(old)) refuse(bundle, "not a regular file");
  if (const File file(bundle, O_RDONLY); file && !kMagic.starts_with(file.read(0, kMagic.size()))) {
    refuse(bundle, "this file is not a bundle, so it is not replaced");
  }
  const File parent(bundle.has_parent_path() ? bundle.parent_path() : ".", O_PATH | O_DIRECTORY);
  if (!parent) refuse(bundle, std::generic_category().message(errno));

  Draft draft(parent, bundle.filename());
  draft.write(std::string(kMagic) + encode_u32(kFormat));
  std::size_t count = 0;
  bool worthwhile = false;
  for (const std::string& key : sorted) {
    require_key(key);
    const std::optional<Entry> entry =
        extra && extra->key == key ? extra->entry : read_entry(folders, key, Access::inspect);
    if (entry) {
      const std::string bytes = encode(key, *entry);
      draft.write(encode_u32(bytes.size()) + bytes);
      ++count;
      worthwhile |= !is_pinned(key);
    } else if (keys) {
      refuse(bundle, fmt::format("{} has no intact entry {}", directory.string(), key));
    }
  }
  if (!worthwhile) {
    const std::string cause = !untrusted.empty() ? fmt::format("{} is not trusted", untrusted[0].string())
                              : fs::exists(directory) ? "damaged entries and tuning do not count"
                                                      : "there is no such folder";
    refuse(bundle,
           fmt::format("not written, since {} holds no entries to export ({}); fill that cache, or name "
                       "another",
                       directory.string(), cause));
  }
  draft.write(encode_u32(0) + encode_u32(count));
  draft.commit();
  return count;
}

std::size_t import_bundle(const fs::path& directory, const fs::path& bundle,
                          const std::function<bool(const Record&)>& wanted) {
  const File file(bundle, O_RDONLY);
  if (!file) refuse(bundle, std::generic_category().message(errno));
  if (!S_ISREG(file.status().st_mode)) refuse(bundle, "not a regular file");  // It is read twice.
  std::set<std::string> left_out;
  walk(file, [&](const Record& record, std::string_view) {
    if (wanted && !wanted(record)) left_out.insert(record.key);
  });

  const File folder = make_own_folder(directory);
  return walk(file, [&](const Record& record, std::string_view bytes) {
    if (left_out.contains(record.key)) return;
    write_entry(folder, record.key, bytes);
    charge(folder, bytes.size(), std::numeric_limits<std::uint64_t>::max());
  });
}

}  // namespace jit::cache
