#pragma once

#include "kv/cuda/kv_rows.cuh"
#include "kv/kv_cache.hpp"

// Quantizes rows, and stores them to the cache and to the output in token order.
//
// In a shuffled V cache a sector holds many tokens. There a group's rows are tokens of one head, whose codes
// meet in a tile of shared memory and are stored from there with a lane for each token.

template <class P>
constexpr bool kTiled = P::kOrder == Order::shuffled_v;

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
    factor = factor_for<P>(scale);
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
