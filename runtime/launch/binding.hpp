#pragma once

#include <cstddef>
#include <span>

#include <jit/options.hpp>
#include <jit/tensor.hpp>

#include "compiler/plan/workspace.hpp"
#include "compiler/spec/parsed.hpp"

namespace jit {

// Adds a value for each name that is only a stride: the least under which its axis clears the others.
DimValues with_named_strides(const Spec& spec, DimValues dims);

// The value of every name, from tensors that may leave out the outputs.
DimValues dims_from(const Spec& whole, std::span<const Argument> arguments);

// A launch's tensors, checked against the spec. Nothing here is on the heap.
class Binding {
 public:
  static constexpr size_t kMaxBytes = (kMaxOperands + 2 + kMaxDims) * 8;

  // Throws an InputError for any tensor that differs from the spec.
  Binding(const Spec::Parsed& spec, const Workspace& workspace, std::span<const Argument> arguments,
          const LaunchOptions& options);

  std::span<const i64> dims() const { return {dims_, spec_.dims.size()}; }
  // Of an operand or a temporary.
  const void* data(size_t index) const;

  // Writes the pointers and dimensions as the generated struct has them (compiler/emit/emit.hpp). It is for
  // launches with work to do, so only here are null pointers refused.
  void write(std::byte* to) const;

 private:
  void check(const Operand& operand, const Tensor& tensor) const;

  const Spec::Parsed& spec_;
  const Workspace& workspace_;
  const LaunchOptions& options_;
  const Tensor* tensors_[kMaxOperands] = {};
  i64 dims_[kMaxDims] = {};
};

}  // namespace jit
