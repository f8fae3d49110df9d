#pragma once

#include "compiler/ops/gemm/gemm.hpp"

// A GEMM with a recipe. Where one tile holds all that a scale depends on, the kernel casts its own result.
// Otherwise it leaves bf16 in the workspace, and the launches of a quantize follow.
namespace jit {

// Sets `out` and the members that go with `cast`. This is the last that is read of the spec's operands.
void read_cast(SpecReader& spec, Gemm& op, const Shape& out);

// The GEMM's launch, with those that its recipe needs before and after it.
Plan with_cast(const Gemm& op, Target target, Launch product, bool few_rows);

}  // namespace jit
