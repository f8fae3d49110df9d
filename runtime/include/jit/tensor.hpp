#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>
#include <vector>

#include <jit/dtype.hpp>
#include <jit/error.hpp>

namespace jit {

// A shape or strides, held inline so that a launch allocates nothing.
class Sizes {
 public:
  static constexpr std::size_t kMaxRank = 8;

  Sizes() = default;
  Sizes(std::span<const std::int64_t> values) : size_(values.size()) {
    if (size_ > kMaxRank) throw InputError("a tensor has at most 8 dimensions");
    std::ranges::copy(values, values_.begin());
  }
  Sizes(std::initializer_list<std::int64_t> values) : Sizes(std::span(values.begin(), values.size())) {}
  Sizes(const std::vector<std::int64_t>& values) : Sizes(std::span(values)) {}

  std::size_t size() const { return size_; }
  const std::int64_t* begin() const { return values_.data(); }
  const std::int64_t* end() const { return values_.data() + size_; }
  std::int64_t operator[](std::size_t axis) const { return values_[axis]; }

 private:
  std::array<std::int64_t, kMaxRank> values_{};
  std::size_t size_ = 0;
};

// The caller's memory: on the device for a GPU target, on the host for the cpu target.
struct Tensor {
  const void* data = nullptr;  // Outputs are written through it too.
  DType dtype{};
  Sizes shape;
  Sizes strides = {};  // In elements. Left out, the tensor is dense and row-major.
};

struct Argument {
  std::string_view name;
  Tensor tensor;
};

}  // namespace jit
