#pragma once

#include "quantize/cuda/quantize_blocks.cuh"

// Reports K::kPartials partial maxima, or leaves them in the workspace. There each is written whole, so
// nothing needs clearing.
template <class K>
KJ_FN void quantize_amax(const K& k) {
  wait_for_predecessor();
  if constexpr (!K::kReportsAmax) let_successor_start(k);  // Then the successor is our own cast.
  const i64 items = ceil_div(k.regions(), K::kThreads / K::kGroup);
  for (int partial = blockIdx.x; partial < K::kPartials; partial += gridDim.x) {
    float amax = 0;
    // From the end, so that the cast finds the start of the tensor in L2.
#pragma unroll 1
    for (i64 item = items - 1 - partial; item >= 0; item -= K::kPartials) {
      amax = fmaxf(amax, BlockShare<K>(k, item).amax());
    }
    if constexpr (K::kReportsAmax) {
      report_amax(k, amax);
    } else {
      amax = group_max<K::kThreads, K::kThreads>(amax);
      if (threadIdx.x == 0) static_cast<float*>(k.workspace)[partial] = amax;
    }
  }
}
