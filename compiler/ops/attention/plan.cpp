#include <algorithm>
#include <bit>

#include "compiler/ops/attention/attention.hpp"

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
  const std::string cause =
      "the plain kernel uses no tensor cores, and reads the cache once for each query and head";
  return op.with_cast({.launches = {launch}, .slow_because = {cause}}, target, false);
}

}  // namespace

// The four functions below are where Hopper's plans plug in.

void Attention::declare_temporaries(SpecReader& /*spec*/) {}

std::vector<i64> Attention::row_limits(Target /*target*/) const { return {}; }

std::vector<Candidate> Attention::candidates(Target target, RowRange /*rows*/) const {
  return {{"plain", 0, [=, this] { return plain_plan(*this, target); }}};
}

Workspace Attention::workspace(Target /*target*/) const { return cast_workspace(); }

}  // namespace jit
