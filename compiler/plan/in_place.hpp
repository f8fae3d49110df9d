#pragma once

#include "compiler/spec/parsed.hpp"

namespace jit {

// Whether the op's kernels are right when `output` and `other` are the very same elements.
bool works_in_place(const Spec::Parsed& spec, const Operand& output, const Operand& other);

}  // namespace jit
