#pragma once

#include "kv/cuda/kv_store.cuh"
#include "kv/cuda/kv_task.cuh"

// Each warp works alone, on one part (q, k or v) of consecutive tokens: a group of P::kGroup lanes takes
// P::kRows heads of one token, and so reads its angles once. Neighbouring groups have neighbouring tokens,
// which fills whole sectors of a shuffled K cache.

// Tokens past the end count as padding. They load the last token's data, so that only stores need a guard
// and no load waits for the slot.
template <class P>
KJ_FN i64 loaded_token(const P& part, i64 token) {
  return lesser(token, part.in().shape[0] - 1);
}

template <class P>
KJ_FN Slot slot_of(const P& part, i64 token) {
  Slot slot{.live = true};
  if constexpr (P::kCached) slot = locate_slot(part, *part.slots().at(loaded_token(part, token)));
  slot.live &= token < part.in().shape[0];
  return slot;
}

// Angles wait for their position, so from DRAM the two take twice as long as the rows. One warp of each
// stripe brings into L2 what a later stripe will need.
template <class P>
KJ_FN void prefetch_token(const P& part, i64 token, i64 position) {
  constexpr int kLane = 2 * P::kPairs / P::kGroup;
  if (in_table(part, position)) prefetch(part.cos_sin().at(position, threadIdx.x % P::kGroup * kLane));
  if constexpr (P::kCached) prefetch(part.slots().at(token));
}

// `lead` is k, which stands for every part that follows it, or a part that does not.
template <class K, class P>
KJ_FN void write_rows(const K& k, const P& lead, u8* memory, i64 stripe, u32 warp) {
  Task<typename P::In> task;
  with_part(k, lead, warp, [&](const auto& part) { task = task_of<K>(part, warp); });
  const i64 first_token = stripe * K::kStripeTokens + task.token;
  if (first_token >= lead.in().shape[0]) return;
  const int group = threadIdx.x % 32 / P::kGroup;
  const auto token_in_warp = [&](int row) { return group + (task.tiled ? row * (32 / P::kGroup) : 0); };
  const auto head_of = [&](int row) { return task.head + (task.tiled ? 0 : row); };

  // Every load is issued here, and only the angles depend on another. A warp loads all that the lead's do,
  // needed or not, since a branch around a load and its first use would wait for it.
  const Share<P> share;
  const Inbox<P> inbox(memory);
  Rope<P> rope(lead, loaded_token(lead, first_token + group));
  const i64 later_token = loaded_token(lead, first_token + group + (warp == 0 ? K::kTokensAhead : 0));
  const Rope<P> later(lead, later_token);
#pragma unroll 1
  for (int row = 0; row < task.rows; ++row) {
    const i64 token = loaded_token(lead, first_token + token_in_warp(row));
    inbox.fetch(row, task.in.at(token, head_of(row)), task.in.stride[2], share);
  }
  const Slot lane_slot = slot_of(lead, first_token + task.slot_token);
  u32 scale = bits_of(1);
  load_if<4>(task.scale != nullptr, task.scale, &scale);
  Norm<P> norm;
  if constexpr (P::kNorm) {
    auto weight = lead.weight();
    with_part(k, lead, warp, [&]<class Part>(const Part& part) {
      if constexpr (Part::kNorm) weight = part.weight();
    });
    norm.load_gains(weight, share);
  }
  if constexpr (P::kRope) {
    // Pinned, or ptxas may wait for the positions before it fetches the rows, or for the rows before this.
    __syncwarp();
    rope.load_angles(lead);
    __syncwarp();
    if (K::kTokensAhead > 0 && warp == 0) prefetch_token(lead, later_token, later.position[0]);
  }
  float factor = factor_for<P>(float_of(scale));
  inbox.wait();

  // The task is the whole warp's, so the shuffles find every lane.
#pragma unroll 1
  for (int index = 0; index < task.rows; ++index) {
    const i64 token = first_token + token_in_warp(index);
    const int head = head_of(index);
    Row<P> row(inbox, index, share);
    if constexpr (P::kNorm || P::kRope) {
      if (task.transformed) row.transform(norm, rope);
    }
    with_part(k, lead, warp, [&]<class Part>(const Part& part) {
      if constexpr (Part::kScales == Scales::given && !kTiled<Part>) {
        if (index > 0 && part.scale().stride[2] != 0) factor = factor_for<P>(*scale_at(part, Slot{}, head));
      }
      const Slot slot = Part::kCached && !kTiled<Part> ? lane_slot : slot_of(part, token);
      store_row(part, row, share, token, head, slot, factor, tile_row<Part>(memory, token_in_warp(index)));
    });
  }
  with_part(k, lead, warp, [&]<class Part>(const Part& part) {
    if constexpr (kTiled<Part>) store_tile(part, memory, lane_slot, task.head);
  });
}

template <class K>
KJ_FN void write_stripe(const K& k, u8* memory, i64 stripe, u32 warp) {
  if constexpr (K::kHasValues) {
    if constexpr (!K::Values::kFollowsKeys) {
      if (has_warp<typename K::Values>(warp)) return write_rows(k, k.values(), memory, stripe, warp);
    }
  }
  if constexpr (K::kHasQueries) {
    if constexpr (!K::Queries::kFollowsKeys) {
      if (has_warp<typename K::Queries>(warp)) return write_rows(k, k.queries(), memory, stripe, warp);
    }
  }
  write_rows(k, k.keys(), memory, stripe, warp);
}

template <class K>
KJ_FN void kv_write(const K& k) {
  extern __shared__ uint4 shared[];
  constexpr int kWarps = K::kThreads / 32;
  const int warp = warp_index();
  u8* memory = reinterpret_cast<u8*>(shared) + warp * K::kWarpBytes;

  wait_for_predecessor();  // No signal. Attention may read the caches before its own wait.
#pragma unroll 1
  for (i64 item = blockIdx.x; item * kWarps < k.warps(); item += gridDim.x) {
    i64 stripe = item * kWarps + warp;
    const u32 index = peel(stripe, K::kStripeWarps);
    write_stripe(k, memory, stripe, index);
    __syncwarp();  // The next item may divide this memory among the lanes differently.
  }
}
