#pragma once

#include <optional>
#include <string>
#include <vector>

#include "compiler/ops/kv/cache.hpp"
#include "compiler/ops/quantize/quantize.hpp"
#include "compiler/plan/op.hpp"

namespace jit {

// The spec is read in spec.cpp, told to the templates in launches.cpp, and planned in plan.cpp. For
// Hopper, tiles.cpp chooses the kernels' constants and tiled_plan.cpp makes their launches.
struct Attention final : Op {
  // The slots of the expressions' names, as templates/attention/attention.hpp fills them.
  static constexpr size_t kLogit = 0, kFirstInput = 3;
  // Of rows, sequences, columns and the window, so that kernels can count them in 32 bits.
  static constexpr i64 kLargestCount = i64{1} << 30;

  Operand q;
  KvCache keys, values;
  bool latent = false;  // `values` is K's cache and scale, with fewer channels.
  BlockTable table;
  std::optional<Operand> q_starts;
  float softmax_scale = 0;
  bool causal = true;
  int window = 0;  // 0 for none.
  std::optional<Operand> sinks;
  std::optional<Expression> score, mask;
  std::vector<Operand> inputs;  // Each as [T, heads].
  bool batch_invariant = false;
  Operand out;  // [T, heads, Dv] in q's dtype. Under a recipe, it is the input of `cast`.
  std::optional<Operand> lse;
  std::optional<Quantize> cast;
  // Where Hopper's kernels leave the states of the parts of cut runs, with room for any plan.
  std::optional<Operand> decode_partials, prefill_partials;
  std::vector<Dim> dims;

  int heads() const { return static_cast<int>(q.extent(1).constant().value()); }
  int group() const { return heads() / keys.heads; }
  int code_bytes() const { return size_of(keys.data.dtype); }
  // Of one head of one token, with its value.
  int key_bytes() const { return (keys.channels + (latent ? 0 : values.channels)) * code_bytes(); }

  // A launch of this template, with the members that templates/attention/attention.hpp lists.
  Launch begin(std::string file) const;
  // The plan whose launches write `out`, with those of the recipe after them. `few_rows` must follow from the
  // plan's name.
  Plan with_cast(Plan plan, Target target, bool few_rows) const;
  // What the recipe needs. Further temporaries follow its own.
  Workspace cast_workspace() const;

  // For the reader to call last, since temporaries follow all operands.
  void declare_temporaries(SpecReader& spec);

  Extent rows() const override { return q.extent(0); }
  std::vector<i64> row_limits(Target target) const override;
  std::vector<Candidate> candidates(Target target, RowRange rows) const override;
  Workspace workspace(Target target) const override;
};

}  // namespace jit
