#pragma once

#include "moe/cuda/moe_sort.cuh"
#include "quantize/cuda/quantize_cast.cuh"

// A block quantizes a token once, and stores it in each of its places. With K::kRanks, for few tokens, no
// sort has run: each block finds its token's places itself, and one more block counts the experts' rows.

// The choices that sort before this one, by expert and then by position. For a whole warp.
template <class K>
KJ_FN int rank_of(const K& k, int choice) {
  const int own = expert_of(k, choice);
  int before = 0;
#pragma unroll 8
  for (int other = threadIdx.x % 32; other < choices(k); other += 32) {
    const int expert = expert_of(k, other);
    before += expert >= 0 && (expert < own || (expert == own && other < choice));
  }
  before = __reduce_add_sync(kAllLanes, before);
  return own < 0 ? -1 : before;
}

// For the whole block.
template <class K>
KJ_FN void find_places(const K& k, int token, int (&places)[K::kTopK]) {
  __syncthreads();  // The last token's have been read.
  if constexpr (K::kRanks) {
    for (int j = threadIdx.x / 32; j < K::kTopK; j += K::kThreads / 32) {
      const int place = rank_of(k, token * K::kTopK + j);
      if (threadIdx.x % 32 == 0) *k.places().at(token, j) = places[j] = place;
    }
  } else if (threadIdx.x < K::kTopK) {
    places[threadIdx.x] = *k.places().at(token, threadIdx.x);
  }
  __syncthreads();
}

template <class K>
KJ_FN void dispatch_token(const K& k, int token, Scaling scaling) {
  __shared__ int places[K::kTopK];
  const auto x = k.x();
  const auto column = [](int h) { return int(h * K::kThreads + threadIdx.x) * kPack; };
  Pack<typename K::In> values[K::kHeld], largest{};
#pragma unroll
  for (int h = 0; h < K::kHeld; ++h)
    values[h] = load_pack<K::kLoadWidth>(x.at(token, column(h)), x.stride[1], x.shape[1] - column(h));
  find_places(k, token, places);

  if constexpr (!K::kPerTensor && K::kRun == 0) {
#pragma unroll
    for (const auto& pack : values) keep_larger(largest, pack);
    scaling = scaling_for(k, group_max<K::kThreads, K::kThreads>(pack_amax(largest)));
  }
#pragma unroll
  for (int h = 0; h < K::kHeld; ++h) {
    if constexpr (K::kRun != 0)
      scaling = scaling_for(k, group_max<K::kRun / kPack, K::kThreads>(pack_amax(values[h])));
    const auto codes = Caster<K>(scaling.factor)([&](int i) { return values[h][i]; });
    const bool leads = K::kRun != 0 ? column(h) % greater(K::kRun, 1) == 0 : column(h) == 0;
#pragma unroll 4
    for (const int place : places) {
      if (place < 0 || column(h) >= x.shape[1]) continue;
      store_pack<kPack>(k.q().at(place, column(h)), 1, kPack, codes);  // The rows are padded.
      if constexpr (!K::kPerTensor) {
        if (leads) *k.scale().at(place, column(h) / greater(K::kRun, 1)) = scaling.scale;
      }
    }
  }
}

template <class K>
KJ_FN void moe_dispatch(const K& k) {
  begin_after_predecessor(k);
  Scaling of_tensor{};
  if constexpr (K::kPerTensor) of_tensor = tensor_scaling(k);
  int item = blockIdx.x;
  for (; item < k.x().shape[0]; item += gridDim.x) dispatch_token(k, item, of_tensor);
  if constexpr (K::kRanks) {
    __shared__ int counts[K::kExperts];
    if (item == k.x().shape[0]) count_choices(k, counts);
  }
}
