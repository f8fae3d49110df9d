#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include <jit/dtype.hpp>

namespace jit::tools {

// Dense and row-major.
struct HostTensor {
  DType dtype;
  std::vector<std::int64_t> shape;
  std::string bytes;

  bool operator==(const HostTensor&) const = default;
};

// Reads the header at once and a tensor when asked, so a checkpoint may be larger than memory. Tensors whose
// dtype is no DType are listed, and fail only when read. Failures are InputErrors that name file and cause.
class SafetensorsFile {
 public:
  explicit SafetensorsFile(const std::filesystem::path& path);

  std::vector<std::string> names() const;  // Sorted.
  HostTensor read(const std::string& name) const;

 private:
  struct Entry {
    std::string dtype;
    std::vector<std::int64_t> shape;
    std::int64_t begin, end;  // From data_start_.
  };

  void parse_header(const std::string& text);
  void check_offsets(std::int64_t data_bytes) const;

  std::filesystem::path path_;
  std::int64_t data_start_ = 0;
  std::map<std::string, Entry> entries_;
};

// Writes aside and renames: after a failure, whatever was at `path` is still there.
void write_safetensors(const std::filesystem::path& path, const std::map<std::string, HostTensor>& tensors);

}  // namespace jit::tools
