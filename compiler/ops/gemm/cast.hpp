#pragma once

#include "compiler/ops/gemm/gemm.hpp"

// A GEMM with a recipe. Where one tile holds all that a scale depends on, the kernel casts its own result.
// Otherwise it leaves that in the workspace, and the launches of a quantize follow.
namespace jit {

// Sets `out` and the members that go with `cast`, whose input is the result rounded to `dtype`. A cast
// in place brings its own input. This declares temporaries that not every target needs, so no other may
// follow.
void add_cast(SpecReader& spec, Gemm& op, Quantize output, DType dtype);

// The GEMM's launch, with those that its recipe needs before and after it. `casts` says whether it writes
// FP8.
Plan with_cast(const Gemm& op, Target target, Launch product, bool casts, bool few_rows);

}  // namespace jit
