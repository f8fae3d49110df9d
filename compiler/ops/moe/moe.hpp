#pragma once

#include "compiler/ops/gemm/gemm.hpp"

namespace jit {

inline constexpr int kMostExperts = 1024, kMostChoices = 32;

// Sort and quantize, two grouped GEMMs, and a weighted sum. Read in spec.cpp and planned in
// plan.cpp.
struct Moe final : Op {
  static constexpr int kWidestToken = 32768;  // The dispatch holds one in registers.

  Operand x, ids, weights, out;
  std::optional<Operand> expert_map;

  // In the workspace. templates/moe/moe.hpp explains the terms.
  Operand counts, places, sources;
  Operand tokens;  // What the dispatch kernel makes of x: a copy, or the codes of `cast`.
  std::optional<Quantize> cast;
  std::optional<Quantize> scan;  // Finds the amax of x, if all tokens share a scale.
  Gemm up, down;
  std::vector<Temporary> temporaries;  // But for those of up's cast, which come last.
  std::vector<Dim> dims;

  i64 experts() const { return counts.extent(0).constant().value(); }
  i64 top_k() const { return ids.extent(1).constant().value(); }
  Extent choices() const { return rows() * top_k(); }

  Extent rows() const override { return x.extent(0); }
  std::vector<i64> row_limits(Target target) const override;
  std::vector<Candidate> candidates(Target target, RowRange rows) const override;
  std::optional<Candidate> candidate_named(Target target, RowRange rows,
                                           std::string_view name) const override;
  Workspace workspace(Target target) const override;
};

}  // namespace jit
