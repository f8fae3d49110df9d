#pragma once

#include "common/kv_cache.hpp"
#include "cuda/kv_rows.cuh"

// Each warp works alone, on one part (q, k or v) of consecutive tokens: a group of P::kGroup lanes takes
// P::kRows heads of one token, and so reads its angles once. Neighbouring groups have neighbouring tokens,
// which fills whole sectors of a shuffled K cache.
//
// In a shuffled V cache a sector holds many tokens. There a group's rows are tokens of one head, whose codes
// meet in a tile of shared memory and are stored from there with a lane for each token.

template <class P>
constexpr bool kTiled = P::kOrder == Order::shuffled_v;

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

template <class P>
KJ_FN typename P::Code* tile_row(u8* memory, int token) {
  return reinterpret_cast<typename P::Code*>(memory + P::kInboxBytes + token * P::kTilePitch);
}

// Narrow stores, but on consecutive slots each instruction fills whole sectors.
template <class P>
KJ_FN void store_tile(const P& part, u8* memory, Slot slot, int head) {
  const int lane = threadIdx.x % 32;
  __syncwarp();
  if (slot.live) {
#pragma unroll 8
    for (int c = lane / P::kTokens; c < P::kChannels; c += 32 / P::kTokens)
      *cache_at(part, slot, head, c) = tile_row<P>(memory, lane % P::kTokens)[c];
  }
}

// `factor` serves scales that are given; one that is computed replaces it. Every lane must call this.
template <class P, class R>
KJ_FN void store_row(const P& part, const Row<R>& row, const Share<R>& share, i64 token, int head, Slot slot,
                     float factor, typename P::Code* tile) {
  if constexpr (P::kScales == Scales::computed) {
    const float scale = scale_for<typename P::Code>(row.amax());
    factor = 1 / scale;
    if (slot.live && threadIdx.x % P::kGroup == 0) *scale_at(part, slot, head) = scale;
  }
#pragma unroll
  for (int r = 0; r < share.kRuns; ++r) {
    const auto codes = row.template codes<typename P::Code>(r, factor);
    const int channel = share.channel[r], count = slot.live ? share.count[r] : 0;
    if constexpr (kTiled<P>) {
      if (share.count[r] != 0) store_shared<P::kRun>(tile + channel, codes);
    } else if constexpr (P::kCached) {
      store_pack<P::kCacheWidth>(cache_at(part, slot, head, channel), channel_stride(part), count, codes);
    }
    if constexpr (P::kHasOut)
      store_pack<P::kOutWidth>(part.out().at(token, head, channel), part.out().stride[2], count, codes);
  }
}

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
          {in.data, {}, {in.stride[0], in.stride[1], in.stride[2]}},
          scale,
          P::kNorm || P::kRope};
}

template <class K, class P>
KJ_FN void write_rows(const K& k, const P& lead, u8* memory, i64 stripe, u32 warp) {
  Task<typename P::In> task;
  with_part(k, lead, warp, [&](const auto& part) { task = task_of<K>(part, warp); });
  const i64 first_token = stripe * K::kStripeTokens + task.token;
  if (first_token >= lead.in().shape[0]) return;
  const int group = threadIdx.x % 32 / P::kGroup;
  const auto token_in_warp = [&](int row) { return group + (kTiled<P> ? row * (32 / P::kGroup) : 0); };

  // Every load is issued here, and only the angles depend on another. A warp loads all that the lead's do,
  // needed or not, since a branch around a load and its first use would wait for it.
  const Share<P> share;
  const Inbox<P> inbox(memory);
  Rope<P> rope(lead, loaded_token(lead, first_token + group));
#pragma unroll 1
  for (int row = 0; row < task.rows; ++row) {
    const i64 token = loaded_token(lead, first_token + token_in_warp(row));
    inbox.fetch(row, task.in.at(token, task.head + (kTiled<P> ? 0 : row)), task.in.stride[2], share);
  }
  const Slot lane_slot = slot_of(lead, first_token + (kTiled<P> ? threadIdx.x % P::kTokens : group));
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
  }
  float factor = 1 / float_of(scale);
  inbox.wait();

  // The task is the whole warp's, so the shuffles find every lane.
#pragma unroll 1
  for (int index = 0; index < task.rows; ++index) {
    const i64 token = first_token + token_in_warp(index);
    const int head = task.head + (kTiled<P> ? 0 : index);
    Row<P> row(inbox, index, share);
    if constexpr (P::kNorm || P::kRope) {
      if (task.transformed) row.transform(norm, rope);
    }
    with_part(k, lead, warp, [&]<class Part>(const Part& part) {
      if constexpr (Part::kScales == Scales::given && !kTiled<Part>) {
        if (index > 0 && part.scale().stride[2] != 0) factor = 1 / *scale_at(part, Slot{}, head);
      }
      const Slot slot = Part::kCached && !kTiled<Part> ? lane_slot : slot_of(part, token);
      store_row(part, row, share, token, head, slot, factor, tile_row<Part>(memory, token_in_warp(index)));
    });
  }
  if constexpr (kTiled<P>) store_tile(lead, memory, lane_slot, task.head);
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
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);  // Shows the compiler that it is uniform.
  u8* memory = reinterpret_cast<u8*>(shared) + warp * K::kWarpBytes;

  begin_after_predecessor();
#pragma unroll 1
  for (i64 item = blockIdx.x; item * kWarps < k.warps(); item += gridDim.x) {
    i64 stripe = item * kWarps + warp;
    const u32 index = peel(stripe, K::kStripeWarps);
    write_stripe(k, memory, stripe, index);
    __syncwarp();  // The next item may divide this memory among the lanes differently.
  }
}
