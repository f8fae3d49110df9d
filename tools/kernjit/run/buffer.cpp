#include "tools/kernjit/run/buffer.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

#include "runtime/launch/driver.hpp"

namespace jit::tools {
namespace {

CUdeviceptr on_device(const std::byte* address) { return reinterpret_cast<CUdeviceptr>(address); }

}  // namespace

Buffer::Buffer(size_t bytes, bool on_gpu) : size_(bytes), on_gpu_(on_gpu) {
  if (!on_gpu) {
    constexpr std::align_val_t kAlign{256};
    data_ = {static_cast<std::byte*>(operator new(bytes, kAlign)),
             [=](std::byte* data) { operator delete(data, kAlign); }};
    return;
  }
  cuda::current_context();
  CUdeviceptr address = 0;
  KJ_CUDA(cuMemAlloc, &address, std::max<size_t>(bytes, 1));
  data_ = {std::bit_cast<std::byte*>(address),
           [](std::byte* data) { KJ_DRIVER(cuMemFree)(on_device(data)); }};
}

void Buffer::fill(unsigned char byte) const {
  if (on_gpu_) {
    KJ_CUDA(cuMemsetD8, on_device(data()), byte, size_);
    KJ_CUDA(cuCtxSynchronize);
  } else {
    std::memset(data(), byte, size_);
  }
}

void Buffer::write(size_t offset, std::string_view bytes) const {
  if (bytes.empty()) return;
  if (on_gpu_) {
    KJ_CUDA(cuMemcpyHtoD, on_device(data() + offset), bytes.data(), bytes.size());
    KJ_CUDA(cuCtxSynchronize);  // From pageable memory, the call may return before the transfer ends.
  } else {
    std::memcpy(data() + offset, bytes.data(), bytes.size());
  }
}

std::string Buffer::read(size_t offset, size_t count) const {
  if (!on_gpu_) return {reinterpret_cast<const char*>(data() + offset), count};
  std::string bytes(count, '\0');
  KJ_CUDA(cuCtxSynchronize);
  KJ_CUDA(cuMemcpyDtoH, bytes.data(), on_device(data() + offset), count);
  return bytes;
}

}  // namespace jit::tools
