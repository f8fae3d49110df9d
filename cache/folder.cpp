#include "cache/folder.hpp"

#include <fcntl.h>

#include <algorithm>
#include <system_error>

#include "cache/entry.hpp"

namespace jit::cache {
namespace {

std::optional<Item::Kind> kind_of(std::string_view suffix) {
  if (suffix == ".entry") return Item::Kind::entry;
  if (suffix == ".lock") return Item::Kind::lock;
  if (suffix == ".pin") return Item::Kind::pin;
  if (suffix.starts_with(".entry-") && suffix.ends_with(".tmp")) return Item::Kind::temporary;
  return {};
}

std::chrono::system_clock::time_point time_of(const timespec& time) {
  return std::chrono::system_clock::from_time_t(time.tv_sec) + std::chrono::microseconds(time.tv_nsec / 1000);
}

}  // namespace

std::optional<Entry> read_entry(const File& folder, const std::string& key, Access access) try {
  const File file(folder, entry_name(key), O_RDONLY | O_NOFOLLOW);
  if (!file) return {};
  const auto size = static_cast<std::size_t>(file.status().st_size);
  if (size > kMaxEntryBytes) return {};
  if (access == Access::inspect) ::fcntl(file.fd(), F_SETFL, O_NOATIME);  // Granted to the owner only.
  return decode(file.read(0, size), key);
} catch (const std::system_error&) {
  return {};
}

std::optional<Entry> read_entry(std::span<const File> folders, const std::string& key, Access access) {
  for (const File& folder : folders) {
    if (auto entry = read_entry(folder, key, access)) return entry;
  }
  return {};
}

void write_entry(const File& folder, const std::string& key, std::string_view bytes) {
  Draft draft(folder, entry_name(key));
  draft.write(bytes);
  draft.commit();
  if (!is_pinned(key)) return;
  if (const File pin(folder, pin_name(key), O_WRONLY | O_CREAT | O_NOFOLLOW); !pin) pin.fail("write");
}

std::vector<Item> scan(std::span<const File> folders) {
  std::vector<Item> items;
  for (const File& folder : folders) {
    for (std::string& name : folder.names()) {
      std::string key = name.substr(0, name.rfind('.', name.find('-')));  // No key holds a '-'.
      const auto kind = kind_of(std::string_view(name).substr(key.size()));
      struct stat status;
      if (!kind || !is_key(key) || ::fstatat(folder.fd(), name.c_str(), &status, AT_SYMLINK_NOFOLLOW) != 0 ||
          !S_ISREG(status.st_mode)) {
        continue;
      }
      items.push_back({&folder, std::move(name), std::move(key), *kind,
                       static_cast<std::uint64_t>(status.st_size),
                       std::max(time_of(status.st_atim), time_of(status.st_mtim))});
    }
  }
  return items;
}

}  // namespace jit::cache
