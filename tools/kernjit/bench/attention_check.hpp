#pragma once

#include "tools/kernjit/bench/workload.hpp"

namespace jit::tools {

// Holds some rows and heads of set 0's `out` to float64. Returns the relative error in norm, or throws an
// Error past 6e-3. It is for causal attention with the default scale, from a bf16 q to dense caches of bf16,
// or of e4m3 with one scale each. All sequences have the same number of rows.
double check_attention(const Workload& workload);

}  // namespace jit::tools
