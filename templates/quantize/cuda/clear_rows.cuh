#pragma once

#include "base/cuda/grid.cuh"
#include "base/cuda/pack.cuh"

template <class K>
KJ_FN void clear_rows(const K& k) {
  wait_for_predecessor();  // No signal. Nothing is known of what x is to its next reader.
  const auto x = k.x();
  for (i64 row = clamp<i64>(*k.row_counts().data, 0, x.shape[0]) + blockIdx.x; row < x.shape[0];
       row += gridDim.x) {
    for (i64 col = threadIdx.x * kPack; col < x.shape[1]; col += K::kThreads * kPack)
      store_pack<K::kStoreWidth>(x.at(row, col), x.stride[1], x.shape[1] - col, Pack<typename K::Out>{});
  }
}
