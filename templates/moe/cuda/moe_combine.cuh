#pragma once

#include "base/cuda/grid.cuh"
#include "base/cuda/pack.cuh"

// A thread sums eight columns of a token's rows, in the order of its choices. The places and the weights were
// final before the second GEMM let this kernel start.
template <class K>
KJ_FN void moe_combine(const K& k) {
  const auto out = k.out();
  const i64 across = ceil_div(out.shape[1], K::kThreads * kPack);
  for (i64 item = blockIdx.x; item < out.shape[0] * across; item += gridDim.x) {
    i64 token = item;
    const i64 column = (peel(token, across) * K::kThreads + threadIdx.x) * kPack,
              count = out.shape[1] - column;
    int places[K::kTopK];
    float weights[K::kTopK], sums[kPack] = {};
#pragma unroll
    for (int j = 0; j < K::kTopK; ++j)
      places[j] = *k.places().at(token, j), weights[j] = widen(*k.weights().at(token, j));
    if (item == blockIdx.x) begin_after_predecessor(k);
    Pack<typename K::Out> rows[K::kTopK];
#pragma unroll
    for (int j = 0; j < K::kTopK; ++j)
      rows[j] = load_pack<K::kLoadWidth>(k.y().at(places[j], column), 1, places[j] < 0 ? 0 : count);
#pragma unroll
    for (int j = 0; j < K::kTopK; ++j) {
#pragma unroll
      for (int i = 0; i < kPack; ++i)
        sums[i] = places[j] < 0 ? sums[i] : fused(weights[j], rows[j][i], sums[i]);
    }
    store_pack<K::kStoreWidth>(out.at(token, column), out.stride[1], count,
                               make_pack<typename K::Out>([&](int i) { return sums[i]; }));
  }
}
