#include "compiler/spec/operand.hpp"

#include <algorithm>
#include <numeric>

namespace jit {

Operand Operand::with_axis(int axis) const {
  Operand result = *this;
  result.shape.insert(result.shape.begin() + axis, 1);
  result.strides.insert(result.strides.begin() + axis, 0);
  return result;
}

Operand Operand::with_rank(int rank) const {
  return this->rank() < rank ? with_axis(0).with_rank(rank) : *this;
}

Operand Operand::transposed() const {
  Operand result = *this;
  std::swap(result.shape[rank() - 1], result.shape[rank() - 2]);
  std::swap(result.strides[rank() - 1], result.strides[rank() - 2]);
  return result;
}

int Operand::aligned_elements(std::span<const Dim> dims) const {
  if (stride(-1) != 1) return 1;
  i64 elements = std::min(align, 16) / size_of(dtype);
  for (int axis = 0; axis < rank() - 1; ++axis) {
    if (shape[axis] != 1) elements = std::gcd(elements, strides[axis].known_divisor(dims));
  }
  return static_cast<int>(elements);
}

int Operand::vector_width(std::span<const Dim> dims) const {
  return static_cast<int>(std::gcd(aligned_elements(dims), extent(-1).known_divisor(dims)));
}

i64 span_of(std::span<const i64> shape, std::span<const i64> strides) {
  i64 span = 1;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 0) return 0;
    span += saturating_product(shape[axis] - 1, strides[axis]);
  }
  return span;
}

bool may_overlap(std::span<const i64> shape, std::span<const i64> strides) {
  if (span_of(shape, strides) == 0) return false;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    i64 inner_span = 1;
    for (size_t other = 0; other < shape.size(); ++other) {
      if (other != axis && strides[other] <= strides[axis]) {
        inner_span += saturating_product(shape[other] - 1, strides[other]);
      }
    }
    if (shape[axis] > 1 && strides[axis] < inner_span) return true;
  }
  return false;
}

}  // namespace jit
