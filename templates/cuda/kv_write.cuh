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

template <class P>
KJ_FN void write_rows(const P& part, u8* memory, i64 first_token, int first_head) {
  const int group = threadIdx.x % 32 / P::kGroup;
  const auto token_in_warp = [&](int row) { return group + (kTiled<P> ? row * (32 / P::kGroup) : 0); };
  const int rows =
      kTiled<P> || P::kHeads % P::kRows == 0 ? P::kRows : lesser(P::kRows, P::kHeads - first_head);

  // Every load is issued here, and only the angles depend on another.
  const Share<P> share;
  const Inbox<P> inbox(memory);
  Rope<P> rope(part, loaded_token(part, first_token + group));
#pragma unroll 4
  for (int row = 0; row < rows; ++row) {
    const i64 token = loaded_token(part, first_token + token_in_warp(row));
    inbox.fetch(row, part.in().at(token, first_head + (kTiled<P> ? 0 : row)), part.in().stride[2], share);
  }
  const Slot lane_slot = slot_of(part, first_token + (kTiled<P> ? threadIdx.x % P::kTokens : group));
  float scale = 1;
  if constexpr (P::kScales == Scales::given) scale = *scale_at(part, Slot{}, first_head);
  const Norm<P> norm(part, share);
  if constexpr (P::kRope) {
    // Pinned, or ptxas may wait for the positions before it fetches the rows, or for the rows before this.
    __syncwarp();
    rope.load_angles(part);
    __syncwarp();
  }
  float factor = 1 / scale;
  inbox.wait();

  // The count of rows is the whole warp's, so the shuffles find every lane.
#pragma unroll 1
  for (int index = 0; index < rows; ++index) {
    const i64 token = first_token + token_in_warp(index);
    const int head = first_head + (kTiled<P> ? 0 : index);
    const Slot slot = kTiled<P> ? slot_of(part, token) : lane_slot;
    Row<P> row(inbox, index, share);
    if constexpr (P::kNorm || P::kRope) row.transform(norm, rope);

    if constexpr (P::kScales == Scales::computed) {
      scale = scale_for<typename P::Code>(row.amax());
      factor = 1 / scale;
      if (slot.live && threadIdx.x % P::kGroup == 0) *scale_at(part, slot, head) = scale;
    } else if constexpr (P::kScales == Scales::given && !kTiled<P>) {
      if (index > 0 && part.scale().stride[2] != 0) factor = 1 / *scale_at(part, Slot{}, head);
    }
#pragma unroll
    for (int r = 0; r < share.kRuns; ++r) {
      const auto codes = row.codes(r, factor);
      const int channel = share.channel[r], count = slot.live ? share.count[r] : 0;
      if constexpr (kTiled<P>) {
        if (share.count[r] != 0)
          store_shared<P::kRun>(tile_row<P>(memory, token_in_warp(index)) + channel, codes);
      } else if constexpr (P::kCached) {
        store_pack<P::kCacheWidth>(cache_at(part, slot, head, channel), channel_stride(part), count, codes);
      }
      if constexpr (P::kHasOut)
        store_pack<P::kOutWidth>(part.out().at(token, head, channel), part.out().stride[2], count, codes);
    }
  }
  if constexpr (kTiled<P>) store_tile(part, memory, lane_slot, first_head);
}

// `index` counts this part's warps within a stripe. Heads vary fastest, so a block reads memory in order.
template <class K, class P>
KJ_FN void write_part(const P& part, u8* memory, i64 stripe, u32 index) {
  constexpr u32 kAcross = P::kWarps / (K::kStripeTokens / P::kTokens);
  const i64 token = stripe * K::kStripeTokens + index / kAcross * P::kTokens;
  if (token < part.in().shape[0])
    write_rows(part, memory, token, index % kAcross * (kTiled<P> ? 1 : P::kRows));
}

// Tokens are cut into stripes, each with a fixed number of warps for k, then for v, then for q.
template <class K>
KJ_FN void kv_write(const K& k) {
  extern __shared__ uint4 shared[];
  constexpr int kWarps = K::kThreads / 32;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);  // Shows the compiler that it is uniform.
  u8* memory = reinterpret_cast<u8*>(shared) + warp * K::kWarpBytes;

  begin_after_predecessor();
  for (i64 item = blockIdx.x; item * kWarps < k.warps(); item += gridDim.x) {
    i64 stripe = item * kWarps + warp;
    const int index = peel(stripe, K::kStripeWarps);
    if (index < K::Keys::kWarps) {
      write_part<K>(k.keys(), memory, stripe, index);
    } else if (index < K::kCachedWarps) {
      if constexpr (K::kHasValues) write_part<K>(k.values(), memory, stripe, index - K::Keys::kWarps);
    } else {
      if constexpr (K::kHasQueries) write_part<K>(k.queries(), memory, stripe, index - K::kCachedWarps);
    }
    __syncwarp();  // The next item may divide this memory among the lanes differently.
  }
}
