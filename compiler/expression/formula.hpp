#pragma once

#include "compiler/expression/expression.hpp"
#include "compiler/spec/operand.hpp"

namespace jit {

class SpecReader;

// An op's epilogue or prologue: an expression, and the further operands that it reads.
struct Formula {
  // The slots of its names. Kernels fill them by number; see templates/base/functions.hpp.
  static constexpr size_t kOwn = 0, kGate = 1, kUp = 2, kFirstInput = 3;

  enum class Default : std::uint8_t { identity, swiglu };

  Expression expression = {{Expression::Variable{kOwn}}};
  // Whether it takes gate and up, the halves of the last axis, so that its result is half as wide.
  bool gated = false;
  std::vector<Operand> inputs;  // Each in the result's shape, with a stride of 0 where it is broadcast.

  bool is_identity() const { return expression.nodes.size() == 1 && expression.uses(kOwn); }

  // Reads `key`, or its short form "activation". `own` names the op's value, whose last axis is `merged`
  // long and is called `axis` in messages.
  static Formula read(SpecReader& spec, const std::string& key, std::string_view own, const Extent& merged,
                      std::string_view axis, Default fallback = Default::identity);
  Extent width(const Extent& merged) const { return gated ? ceil_div(merged, 2) : merged; }
  void read_inputs(SpecReader& spec, const Shape& result);
};

}  // namespace jit
