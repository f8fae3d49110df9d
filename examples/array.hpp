#pragma once

#include <cstdint>
#include <cstring>

#include <jit/jit.hpp>

#include "driver.hpp"

// An operand, zeroed, in memory that both the host and the kernel can reach. Copies share it, and it is
// never freed. Elements are counted in row-major order; those of FP8 and f16 are for kernels only.
class Array {
 public:
  Array(jit::OperandInfo info, bool on_gpu)
      : info_(std::move(info)), data_(static_cast<char*>(shared_memory(info_.bytes, on_gpu))) {
    std::memset(data_, 0, info_.bytes);
  }

  jit::Tensor tensor() const { return {data_, info_.dtype, info_.shape, info_.strides}; }

  std::int64_t size() const {
    std::int64_t count = 1;
    for (const std::int64_t extent : info_.shape) count *= extent;
    return count;
  }

  // Of f32 or bf16, which is the high half of an f32.
  float operator[](std::int64_t index) const {
    float value = 0;
    const int bytes = size_of(info_.dtype);
    std::memcpy(reinterpret_cast<char*>(&value) + sizeof value - bytes, address(index), bytes);
    return value;
  }

  // Sets each element to value(index).
  template <class Value>
  void fill(Value value) const {
    const int bytes = size_of(info_.dtype);
    for (std::int64_t index = 0, count = size(); index < count; ++index) {
      if (info_.dtype == jit::DType::i32 || info_.dtype == jit::DType::i64) {
        const auto whole = static_cast<std::int64_t>(value(index));
        std::memcpy(address(index), &whole, bytes);
      } else {
        const auto real = static_cast<float>(value(index));
        std::memcpy(address(index), reinterpret_cast<const char*>(&real) + sizeof real - bytes, bytes);
      }
    }
  }

 private:
  char* address(std::int64_t index) const {
    std::int64_t offset = 0;
    for (std::size_t axis = info_.shape.size(); axis-- > 0; index /= info_.shape[axis]) {
      offset += index % info_.shape[axis] * info_.strides[axis];
    }
    return data_ + offset * size_of(info_.dtype);
  }

  jit::OperandInfo info_;
  char* data_;
};
