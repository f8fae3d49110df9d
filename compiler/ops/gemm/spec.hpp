#pragma once

#include "compiler/ops/gemm/gemm.hpp"

// The parts of a GEMM's reader that an op made of GEMMs shares.
namespace jit {

// Weights of any kind, before their scales are read: FP8, 16-bit, or packed as the key NAME_packing says.
struct WeightCodes {
  Operand codes;  // As in Gemm::Factor, but of the rank that the spec gives them.
  Node holder;    // Of their "shape", for messages.
  std::optional<Gemm::Factor::Packed> packed;

  static WeightCodes read(SpecReader& spec, const std::string& name, int min_rank);
  // Refuses tokens that they cannot multiply. `remedy` says how to get 16-bit ones.
  void check_tokens(DType tokens, std::string_view remedy) const;
};

// With the scales under the key CODES_scale, which 16-bit codes must lack.
Gemm::Factor read_factor(SpecReader& spec, const WeightCodes& weights);
// One for each matrix of b, or with an explicit shape of [N] one for all.
std::optional<Operand> read_bias(SpecReader& spec, const std::string& name, const Operand& b);
// After both factors.
void read_flags(SpecReader& spec, Gemm& op);

}  // namespace jit
