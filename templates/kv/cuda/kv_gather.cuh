#pragma once

#include "base/cuda/grid.cuh"
#include "base/cuda/pack.cuh"
#include "kv/kv_gather.hpp"

// A thread takes one pack of channels from P::kHeld heads of a row. P::kTogether neighbouring lanes take
// neighbouring rows: in a shuffled cache, those share sectors.
template <class K, class P>
KJ_FN void gather_part(const K& k, const P& part, i64 index) {
  const i64 within = peel(index, P::kTogether);
  const int channel = peel(index, ceil_div(P::kChannels, kPack)) * kPack;
  const int first_head = peel(index, ceil_div(P::kHeads, P::kHeld)) * P::kHeld;
  if (index * P::kTogether + within >= k.rows()) return;
  const GatheredRow<P> row(k, part, index * P::kTogether + within);
  const int count = P::kChannels % kPack == 0 ? kPack : P::kChannels - channel;

  Pack<typename P::Code> codes[P::kHeld];
  float scales[P::kHeld];
#pragma unroll
  for (int h = 0; h < P::kHeld; ++h) {
    const int head = lesser(first_head + h, P::kHeads - 1);
    codes[h] = load_pack<P::kCacheWidth>(cache_at(part, row.slot, head, channel), channel_stride(part),
                                         row.slot.live ? count : 0);
    scales[h] = row.scale(part, head);
  }
  const auto out = part.out();
#pragma unroll
  for (int h = 0; h < P::kHeld; ++h) {
    const auto values = make_pack<typename P::Out>([&](int i) { return codes[h][i] * scales[h]; });
    store_pack<P::kOutWidth>(out.at(row.sequence, row.token, first_head + h, channel), out.stride[3],
                             first_head + h < P::kHeads ? count : 0, values);
  }
}

// The items of k come first, and then those of v.
template <class K>
KJ_FN void kv_gather(const K& k) {
  wait_for_predecessor();  // No signal. Attention may read k and v before its own wait.
  for (i64 item = blockIdx.x; item < k.items() * (K::kHasValues ? 2 : 1); item += gridDim.x) {
    if (item < k.items()) {
      gather_part(k, k.keys(), item * K::kThreads + threadIdx.x);
    } else if constexpr (K::kHasValues) {
      gather_part(k, k.values(), (item - k.items()) * K::kThreads + threadIdx.x);
    }
  }
}
