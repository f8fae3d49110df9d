#pragma once

#include <cstdint>

#include <jit/tensor.hpp>

#include "compiler/spec/extent.hpp"

namespace jit {

// The bytes that a tensor's elements occupy. Its strides must not be negative, nor its span over 2^48.
class Footprint {
 public:
  Footprint() = default;  // Uninitialized, since a launch keeps an array of these.
  explicit Footprint(const Tensor& tensor);

  // Exact, so views that interleave do not intersect. Only where a million steps leave it undecided does it
  // say true regardless.
  bool intersects(const Footprint& other) const {
    return begin_ < other.end_ && other.begin_ < end_ && shares_a_byte(other);
  }
  // The same elements at the same indices.
  bool coincides(const Footprint& other) const;

 private:
  bool shares_a_byte(const Footprint& other) const;

  const Tensor* tensor_;
  std::uintptr_t begin_, end_;    // Both 0 if there is no element.
  i64 strides_[Sizes::kMaxRank];  // In bytes; 0 for an axis that is never stepped along.
};

}  // namespace jit
