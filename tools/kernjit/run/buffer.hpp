#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

namespace jit::tools {

// Uninitialized memory on the current GPU or on the host, aligned to 256 bytes. Copies are synchronous.
class Buffer {
 public:
  Buffer(size_t bytes, bool on_gpu);

  std::byte* data() const { return data_.get(); }
  size_t size() const { return size_; }

  void fill(unsigned char byte) const;
  void write(size_t offset, std::string_view bytes) const;
  std::string read(size_t offset, size_t count) const;

 private:
  std::shared_ptr<std::byte> data_;
  size_t size_;
  bool on_gpu_;
};

}  // namespace jit::tools
