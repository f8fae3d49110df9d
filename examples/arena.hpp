#pragma once

#include <cstddef>
#include <cstring>
#include <vector>

#include <jit/call.hpp>

#include "driver.hpp"

// An allocator that hands out the same blocks again after each reset. Kernels on one stream may use them
// at once. The host must first wait for the kernels that used them before.
class Arena {
 public:
  explicit Arena(bool on_gpu) : on_gpu_(on_gpu) {}

  void* take(std::size_t bytes) {
    if (used_ == blocks_.size()) blocks_.emplace_back();
    Block& block = blocks_[used_++];
    if (block.bytes < bytes) block = {shared_memory(bytes, on_gpu_), bytes};
    return block.data;
  }
  void reset() { used_ = 0; }
  void wait() const {
    if (on_gpu_) call_driver("cuCtxSynchronize");
  }

  jit::Allocator allocator() {
    return [this](const jit::OperandInfo& operand) { return take(operand.bytes); };
  }

  // A dense tensor: a copy of `values`, or zeros.
  jit::Tensor tensor(jit::DType dtype, const jit::Sizes& shape, const void* values = nullptr) {
    std::size_t bytes = size_of(dtype);
    for (const std::int64_t extent : shape) bytes *= extent;
    void* data = take(bytes);
    if (bytes != 0) values != nullptr ? std::memcpy(data, values, bytes) : std::memset(data, 0, bytes);
    return {data, dtype, shape};
  }
  jit::Tensor indices(const std::vector<std::int64_t>& values) {
    return tensor(jit::DType::i64, {std::ssize(values)}, values.data());
  }

 private:
  struct Block {
    void* data = nullptr;
    std::size_t bytes = 0;
  };

  bool on_gpu_;
  std::vector<Block> blocks_;
  std::size_t used_ = 0;
};
