#pragma once

#include "kv/cuda/kv_store.cuh"

// Which part, tokens and heads a warp of kv_write takes.

// Tokens are cut into stripes, each with a fixed number of warps for k, then for v, then for q.
template <class P>
KJ_FN bool has_warp(u32 warp) {
  return warp - P::kFirstWarp < u32(P::kWarps);
}

// Compile time follows the number of copies of write_rows, so k's also serves the parts that follow k: those
// that the planner finds to be loaded alike. This calls `use` with the warp's own part.
template <class K, class Lead, class Use>
KJ_FN void with_part(const K& k, const Lead& lead, u32 warp, Use use) {
  if constexpr (Lead::kFollowsKeys && K::kHasValues) {
    if constexpr (K::Values::kFollowsKeys) {
      if (has_warp<typename K::Values>(warp)) return use(k.values());
    }
  }
  if constexpr (Lead::kFollowsKeys && K::kHasQueries) {
    if constexpr (K::Queries::kFollowsKeys) {
      if (has_warp<typename K::Queries>(warp)) return use(k.queries());
    }
  }
  use(lead);
}

// What a warp takes of its part.
template <class In>
struct Task {
  int token;  // The first, within the stripe.
  int head;   // The first.
  int rows;
  bool tiled;      // Its rows are tokens, not heads.
  int slot_token;  // Within the warp, the token whose slot this lane keeps.
  View<const In, 3> in;
  const float* scale;  // That of the first head, if scales are given.
  bool transformed;
};

// Heads vary fastest, so a block reads memory in order.
template <class K, class P>
KJ_FN Task<typename P::In> task_of(const P& part, u32 warp) {
  constexpr u32 kAcross = P::kWarps / (K::kStripeTokens / P::kTokens);
  const u32 index = warp - P::kFirstWarp;
  const int head = index % kAcross * (kTiled<P> ? 1 : P::kRows);
  const int rows = kTiled<P> || P::kHeads % P::kRows == 0 ? P::kRows : lesser(P::kRows, P::kHeads - head);
  const auto in = part.in();
  const float* scale = nullptr;
  if constexpr (P::kScales == Scales::given) scale = scale_at(part, Slot{}, head);
  return {int(index / kAcross * P::kTokens),
          head,
          rows,
          kTiled<P>,
          int(kTiled<P> ? threadIdx.x % P::kTokens : threadIdx.x % 32 / P::kGroup),
          {in.data, {}, {in.stride[0], in.stride[1], in.stride[2]}},
          scale,
          P::kNorm || P::kRope};
}
