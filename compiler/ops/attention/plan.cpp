#include <algorithm>
#include <bit>

#include "compiler/ops/attention/tiles.hpp"

namespace jit {
namespace {

// Serves every spec on every target, a row's head at a time.
Plan plain_plan(const Attention& op, Target target) {
  Launch launch =
      op.begin(target == Target::cpu ? "attention/cpu/attention.hpp" : "attention/cuda/attention_plain.cuh");
  launch.work = op.rows() * op.heads();
  if (target == Target::cpu) return op.with_cast({.launches = {launch}}, target, false);
  const size_t packs = ceil_div(std::max(op.keys.channels, op.values.channels), kPack);
  launch.threads = 128;
  launch.constant("kLanes", std::min<size_t>(std::bit_ceil(packs), 32));
  const std::vector<std::string> causes = target == Target::sm_90a
                                              ? tile_obstacles(op)
                                              : std::vector<std::string>{"the fast kernels need sm_90a"};
  return op.with_cast({.launches = {launch}, .slow_because = causes}, target, false);
}

bool uses_tiles(const Attention& op, Target target) {
  return target == Target::sm_90a && tile_obstacles(op).empty();
}

}  // namespace

void Attention::declare_temporaries(SpecReader& spec) {
  if (!uses_tiles(*this, Target::sm_90a)) return;
  const std::vector<AttentionTiles> offered = offered_tiles(*this, kLargestCount);
  if (offered[0].decode) {
    const auto floats = [&](const AttentionTiles& tiles) { return partial_floats(*this, *tiles.decode); };
    // Where there are several, their sizes are constants.
    const AttentionTiles largest =
        std::ranges::max(offered, {}, [&](const auto& tiles) { return floats(tiles).constant(); });
    decode_partials = spec.temporary("decode_partials", DType::f32, {floats(largest)});
  }
  if (const auto& prefill = offered[0].prefill)
    prefill_partials = spec.temporary("prefill_partials", DType::f32, {partial_floats(*this, *prefill)});
}

// With so few tokens, no sequence needs the prefill kernel.
std::vector<i64> Attention::row_limits(Target target) const {
  if (!q_starts || !uses_tiles(*this, target) || decode_rows(*this) == 0) return {};
  return {decode_rows(*this) / group()};
}

std::vector<Candidate> Attention::candidates(Target target, RowRange rows) const {
  if (!uses_tiles(*this, target)) return {{"plain", 0, [=, this] { return plain_plan(*this, target); }}};
  std::vector<Candidate> result;
  for (const AttentionTiles& tiles : offered_tiles(*this, rows.max))
    result.push_back(
        {tiles.name(), static_cast<double>(result.size()), [=, this] { return tiled_plan(*this, tiles); }});
  return result;
}

Workspace Attention::workspace(Target target) const {
  Workspace space = cast_workspace();
  for (const auto& partials : {decode_partials, prefill_partials}) {
    if (partials && target == Target::sm_90a) space.temporaries.push_back({*partials});
  }
  return space;
}

}  // namespace jit
