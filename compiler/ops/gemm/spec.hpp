#pragma once

#include "compiler/ops/gemm/gemm.hpp"

// The parts of a GEMM's reader that an op made of GEMMs shares.
namespace jit {

// With the scales under the key CODES_scale.
Gemm::Factor read_factor(SpecReader& spec, const Operand& codes);
// One for each matrix of b, or with an explicit shape of [N] one for all.
std::optional<Operand> read_bias(SpecReader& spec, const std::string& name, const Operand& b);
// After both factors.
void read_flags(SpecReader& spec, Gemm& op);

}  // namespace jit
