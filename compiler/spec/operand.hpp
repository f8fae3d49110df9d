#pragma once

#include <span>
#include <string>

#include <jit/dtype.hpp>
#include <jit/spec.hpp>

#include "compiler/spec/extent.hpp"

namespace jit {

// A tensor that the caller passes, or a planner's rearrangement of one.
struct Operand {
  std::string name;
  int index = 0;  // Its place among the spec's operands, and so among the kernel's pointers.
  DType dtype{};
  Shape shape;
  Shape strides;
  int align = 0;
  Access access{};

  int rank() const { return static_cast<int>(shape.size()); }
  // A negative axis counts from the end.
  const Extent& extent(int axis) const { return shape[axis < 0 ? axis + rank() : axis]; }
  const Extent& stride(int axis) const { return strides[axis < 0 ? axis + rank() : axis]; }

  // With an axis of extent 1 inserted before `axis`; with such axes in front, up to `rank`.
  Operand with_axis(int axis) const;
  Operand with_rank(int rank) const;
  // With the last two axes exchanged.
  Operand transposed() const;

  // The most elements, a power of two within 16 bytes, on whose boundary every run along the last axis
  // starts. 1 if that axis is not contiguous.
  int aligned_elements(std::span<const Dim> dims) const;
  // The same, but dividing the last extent too: an access of this width never straddles a row's end.
  int vector_width(std::span<const Dim> dims) const;
};

// Elements from the first to the last, saturating.
i64 span_of(std::span<const i64> shape, std::span<const i64> strides);

// Whether the axes fail to nest, so that two elements may share an address.
bool may_overlap(std::span<const i64> shape, std::span<const i64> strides);

}  // namespace jit
