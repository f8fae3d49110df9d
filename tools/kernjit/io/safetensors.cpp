// The format: the length of the header as a little-endian u64; the header, a JSON object that gives each
// tensor's dtype, shape and data_offsets; and the tensors' bytes, back to back.

#include "tools/kernjit/io/safetensors.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>
#include <nlohmann/json.hpp>
#include <optional>
#include <random>
#include <tuple>

#include <jit/error.hpp>

#include "compiler/spec/document.hpp"
#include "compiler/spec/node.hpp"

namespace jit::tools {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using File = std::unique_ptr<std::FILE, decltype([](std::FILE* file) { std::fclose(file); })>;

static_assert(std::endian::native == std::endian::little);

constexpr std::int64_t kLengthBytes = 8;
constexpr size_t kMaxRank = 64;  // NumPy's.

template <typename Exception = InputError, typename... Args>
[[noreturn]] void fail(const fs::path& path, fmt::format_string<Args...> cause, Args&&... args) {
  throw Exception(fmt::format("{}: {}", path.string(), fmt::format(cause, std::forward<Args>(args)...)));
}

// Nothing if it overflows. An extent of 0 does not excuse the others, from which strides are made.
std::optional<std::int64_t> dense_bytes(DType dtype, const std::vector<std::int64_t>& shape) {
  std::int64_t bytes = size_of(dtype);
  for (const std::int64_t extent : shape) {
    if (__builtin_mul_overflow(bytes, std::max<std::int64_t>(extent, 1), &bytes)) return std::nullopt;
  }
  return std::ranges::count(shape, 0) > 0 ? 0 : bytes;
}

// A pipe cannot be read out of order, and a device must not be renamed over.
void reject_special_file(const fs::path& path) {
  std::error_code left_to_fopen;
  const fs::file_status status = fs::status(path, left_to_fopen);
  if (fs::is_directory(status)) fail(path, "is a folder, not a safetensors file");
  if (fs::is_other(status)) fail(path, "is not a regular file");
}

std::string read_range(const fs::path& path, std::int64_t offset, std::int64_t count) {
  const File file(std::fopen(path.c_str(), "rbe"));
  if (!file || fseeko(file.get(), offset, SEEK_SET) != 0) fail(path, "{}", std::strerror(errno));
  std::string bytes(count, '\0');
  if (std::fread(bytes.data(), 1, bytes.size(), file.get()) != bytes.size()) {
    if (std::ferror(file.get())) fail(path, "{}", std::strerror(errno));
    fail(path, "is truncated: it ends before byte {}", offset + count);
  }
  return bytes;
}

void replace_file(const fs::path& path, const std::vector<std::string_view>& parts) {
  reject_special_file(path);
  std::error_code error;
  const fs::path target = fs::weakly_canonical(path, error);  // Through a link, as a plain write would go.
  if (error) fail(path, "cannot be written: {}", error.message());

  const fs::path aside = target.parent_path() / fmt::format(".kernjit-{:08x}.tmp", std::random_device()());
  const File file(std::fopen(aside.c_str(), "wbxe"));
  if (!file) fail(path, "cannot be written: {}", std::strerror(errno));
  const auto write = [&](std::string_view part) {
    return std::fwrite(part.data(), 1, part.size(), file.get()) == part.size();
  };
  if (!std::ranges::all_of(parts, write) || std::fflush(file.get()) != 0 || fsync(fileno(file.get())) != 0 ||
      std::rename(aside.c_str(), target.c_str()) != 0) {
    const int cause = errno;
    std::remove(aside.c_str());
    fail<Error>(path, "cannot be written: {}", std::strerror(cause));
  }
}

}  // namespace

SafetensorsFile::SafetensorsFile(const fs::path& path) : path_(path) {
  reject_special_file(path);
  const std::string start = read_range(path, 0, kLengthBytes);
  // The first line of a pointer is "version <the address of its specification>".
  if (start == "version ") fail(path, "is a Git LFS pointer, not the data: run `git lfs pull`");

  std::uint64_t header_bytes = 0;
  std::memcpy(&header_bytes, start.data(), kLengthBytes);
  if (header_bytes > kMaxJsonBytes) {
    fail(path,
         "is not a safetensors file, or is too large a one: its header would take {} bytes, and the limit is "
         "{} MiB",
         header_bytes, kMaxJsonBytes >> 20);
  }
  data_start_ = kLengthBytes + static_cast<std::int64_t>(header_bytes);
  parse_header(read_range(path, kLengthBytes, data_start_ - kLengthBytes));
  check_offsets(static_cast<std::int64_t>(fs::file_size(path)) - data_start_);
}

void SafetensorsFile::parse_header(const std::string& text) {
  const Node header = Node::parse(text, path_.string() + ": its header");
  for (const std::string& name : header.keys()) {
    if (name == "__metadata__") continue;
    const Node tensor = header[name];
    Entry& entry = entries_[name] = {.dtype = tensor["dtype"].string()};
    for (const Node& extent : tensor["shape"].items(0, kMaxRank)) {
      entry.shape.push_back(extent.integer(0, kMaxElements));
    }
    const std::vector<Node> offsets = tensor["data_offsets"].items(2, 2);
    entry.begin = offsets[0].integer(0, kMaxElements);
    entry.end = offsets[1].integer(entry.begin, kMaxElements);
  }
}

// The format allows neither gaps nor overlaps, so either one means damage.
void SafetensorsFile::check_offsets(std::int64_t data_bytes) const {
  std::vector<std::tuple<std::int64_t, std::int64_t, std::string_view>> ranges;
  ranges.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) ranges.emplace_back(entry.begin, entry.end, name);
  std::ranges::sort(ranges);

  std::int64_t covered = 0;
  for (const auto& [begin, end, name] : ranges) {
    if (begin != covered) fail(path_, "tensor '{}' begins at offset {}, not at {}", name, begin, covered);
    covered = end;
  }
  if (covered > data_bytes) fail(path_, "is truncated: it holds {} of {} bytes of data", data_bytes, covered);
  if (covered < data_bytes) fail(path_, "has {} bytes after its last tensor", data_bytes - covered);
}

std::vector<std::string> SafetensorsFile::names() const {
  std::vector<std::string> names;
  names.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) names.push_back(name);
  return names;
}

HostTensor SafetensorsFile::read(const std::string& name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) fail(path_, "has no tensor '{}'", name);
  const Entry& entry = found->second;

  const auto* known = std::ranges::find(kDTypes, entry.dtype, &DTypeInfo::safetensors_name);
  if (known == std::end(kDTypes)) {
    std::vector<std::string_view> names;
    for (const DTypeInfo& info : kDTypes) names.push_back(info.safetensors_name);
    fail(path_, "tensor '{}' has dtype {}; allowed: {}", name, entry.dtype, fmt::join(names, ", "));
  }
  const DType dtype = known->dtype;
  const std::optional<std::int64_t> bytes = dense_bytes(dtype, entry.shape);
  if (!bytes) fail(path_, "the shape {} of tensor '{}' overflows 64 bits", entry.shape, name);
  if (*bytes != entry.end - entry.begin) {
    fail(path_, "tensor '{}' has {} bytes, but {} {} takes {}", name, entry.end - entry.begin, entry.dtype,
         entry.shape, *bytes);
  }
  return {
      .dtype = dtype, .shape = entry.shape, .bytes = read_range(path_, data_start_ + entry.begin, *bytes)};
}

void write_safetensors(const fs::path& path, const std::map<std::string, HostTensor>& tensors) {
  json header = json::object();
  std::vector<std::string_view> parts;
  std::size_t offset = 0;
  // With the widest elements first and the header padded, a reader that maps the file finds all aligned.
  for (const int width : {8, 4, 2, 1}) {
    for (const auto& [name, tensor] : tensors) {
      if (size_of(tensor.dtype) != width) continue;
      if (dense_bytes(tensor.dtype, tensor.shape) != std::ssize(tensor.bytes)) {
        fail<Error>(path, "tensor '{}' has {} bytes, which is not {} {}", name, tensor.bytes.size(),
                    name_of(tensor.dtype), tensor.shape);
      }
      header[name] = {{"dtype", info_of(tensor.dtype).safetensors_name},
                      {"shape", tensor.shape},
                      {"data_offsets", {offset, offset + tensor.bytes.size()}}};
      offset += tensor.bytes.size();
      parts.emplace_back(tensor.bytes);
    }
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const std::uint64_t length = text.size();
  parts.insert(parts.begin(), {{reinterpret_cast<const char*>(&length), kLengthBytes}, text});
  replace_file(path, parts);
}

}  // namespace jit::tools
