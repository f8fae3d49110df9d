#include <algorithm>
#include <numeric>

#include "compiler/ops/attention/attention.hpp"

namespace jit {
namespace {

member::Part part_of(std::string type, const KvCache& cache, std::span<const Dim> dims) {
  Launch part;
  cache.describe(part);
  part.constant("kChannels", cache.channels);
  part.constant("kWidth", std::gcd(cache.aligned_channels(dims), std::gcd(cache.channels, kPack)));
  return {std::move(type), std::move(part.members)};
}

}  // namespace

Launch Attention::begin(std::string file) const {
  Launch launch{.file = std::move(file)};
  launch.type("Query", q.dtype);
  launch.constant("kHeads", heads());
  launch.constant("kKvHeads", keys.heads);
  launch.constant("kGroup", group());
  launch.constant("kChannels", keys.channels);
  launch.constant("kValueChannels", values.channels);
  launch.constant("kQueryWidth", q.vector_width(dims));
  launch.constant("kOutWidth", out.vector_width(dims));
  launch.constant("kLatent", latent);
  launch.constant("kSoftmaxScale", softmax_scale);
  launch.constant("kCausal", causal);
  launch.constant("kWindow", window);
  launch.constant("kBatchInvariant", batch_invariant);
  launch.constant("kHasStarts", q_starts.has_value());
  launch.constant("kHasSinks", sinks.has_value());
  launch.constant("kHasLse", lse.has_value());
  launch.constant("kHasScore", score.has_value());
  launch.constant("kHasMask", mask.has_value());

  launch.view("q", q);
  launch.view("out", out);
  launch.view("block_table", table.blocks);
  launch.view("seq_lens", table.lengths);
  for (const auto& operand : {q_starts, sinks, lse}) {
    if (operand) launch.view(operand->name, *operand);
  }
  launch.add("keys", part_of("Keys", keys, dims));
  launch.add("values", part_of("Values", values, dims));

  if (score) launch.add("evaluate_score", *score);
  if (mask) launch.add("evaluate_mask", *mask);
  member::Inputs views;
  for (const Operand& input : inputs) views.push_back({input});
  launch.inputs(kFirstInput, std::move(views));
  return launch;
}

Plan Attention::with_cast(Plan plan, Target target, bool few_rows) const {
  if (cast) std::ranges::copy(cast->cast_launches(target, few_rows), std::back_inserter(plan.launches));
  return plan;
}

Workspace Attention::cast_workspace() const {
  return cast ? Workspace{cast->workspace_bytes(), {{cast->x}}} : Workspace();
}

}  // namespace jit
