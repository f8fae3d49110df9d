#pragma once

#include "compiler/ops/gemm/spec.hpp"

// Reads a `b` that is a list of matrices. Part 0 has the operands b0, b0_scale and b0_bias, and so on.
namespace jit {

// Each part's codes, or those of a whole b.
std::vector<WeightCodes> read_weight_codes(SpecReader& spec);
// Their scales and biases, into op.b, op.bias and op.weight_parts.
void read_weight_parts(SpecReader& spec, const std::vector<WeightCodes>& codes, Gemm& op);
// Once the epilogue is known.
void arrange_weight_parts(const SpecReader& spec, Gemm& op);

}  // namespace jit
