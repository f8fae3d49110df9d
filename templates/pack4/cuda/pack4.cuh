#pragma once

#include "base/cuda/grid.cuh"
#include "pack4/pack4.hpp"

template <class K>
KJ_FN void pack4(const K& k) {
  wait_for_predecessor();  // No signal. A GEMM may read its weights before its own wait.
  const i64 stride = i64(gridDim.x) * K::kThreads;
  for (i64 row = i64(blockIdx.x) * K::kThreads + threadIdx.x; row < k.rows(); row += stride)
    RowPacker<K>(k, row).run();
}
