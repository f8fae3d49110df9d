#pragma once

#include <optional>
#include <vector>

#include "compiler/expression/formula.hpp"
#include "compiler/ops/quantize/recipe.hpp"
#include "compiler/plan/op.hpp"
#include "compiler/spec/norm.hpp"

namespace jit {

// The spec is read in spec.cpp and planned in plan.cpp. The op `amax` is one of these with no `outputs`.
struct Quantize final : Op {
  struct Output {
    Operand q;
    Operand scale;  // An input under the static rule. Unused unless `casts`.
    bool transposed = false;
  };

  struct Norm : RmsNorm {
    Operand weight;
    std::optional<Operand> residual;
  };

  // The most bytes of a row that fit registers, as a norm and `in_place` need.
  static constexpr i64 kLongestHeldRow = 65536;

  Recipe recipe;
  Operand x;  // Under a gated prologue, its gate half.
  Formula prologue;
  std::optional<Norm> norm;
  std::vector<Output> outputs;  // q, and then q_t.
  std::optional<Operand> scale_ub;
  std::optional<Operand> row_counts;
  std::optional<Operand> k_ends;  // Its groups divide the last axis of the last output.
  std::optional<Operand> multiplier;
  std::optional<Operand> amax;  // The tensor's: either given, or reported.
  std::vector<Dim> dims;
  bool in_place = false;  // Each row of q begins where that of x does. For contiguous rows in the workspace.
  // Rows past `row_counts` are left alone, not quantized as zeros. For scales that no two rows compute
  // together.
  bool skips_uncounted = false;

  // False under the recipe "none", where q is the norm's result as it is.
  bool casts() const { return size_of(recipe.format) == 1; }
  bool reports_amax() const { return amax && amax->access == Access::write; }

  // Whether one row's values can change another row's codes.
  bool couples_rows() const;

  // For an op whose result leaves as FP8: reads "recipe", `q`, its scale and the scalars that the rule takes.
  // The caller then sets `x` and `dims`.
  static Quantize read_cast(SpecReader& spec, const std::string& q, const Shape& shape);
  // For such an op without a recipe.
  static void refuse_cast_keys(const SpecReader& spec);
  // The launches that follow that op's own. A plan follows from its name alone, so the op says whether the
  // rows are few, and not how many they are.
  std::vector<Launch> cast_launches(Target target, bool few_rows) const;
  // For a kernel that casts by itself: what templates/base/scale_rule.hpp needs, and the launch that must
  // precede it if it reports its amax.
  void describe_scaling(Launch& launch) const;
  Launch reset_launch(Target target, bool stores_scale) const;

  Extent rows() const override;
  std::vector<i64> row_limits(Target target) const override;
  std::vector<Candidate> candidates(Target target, RowRange rows) const override;
  Workspace workspace(Target /*target*/) const override { return {workspace_bytes()}; }
  size_t workspace_bytes() const;
};

}  // namespace jit
