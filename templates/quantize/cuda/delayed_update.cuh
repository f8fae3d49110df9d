#pragma once

#include "base/cuda/grid.cuh"
#include "quantize/delayed_update.hpp"

// A thread block shifts one tensor's history in place. It starts at the old end, so that no round reads what
// an earlier one wrote.
template <class K>
KJ_FN void delayed_update(const K& k) {
  wait_for_predecessor();  // No signal. A kernel may read the multipliers before its own wait.
  const auto history = k.history();
#pragma unroll 1
  for (i64 tensor = blockIdx.x; tensor < history.shape[0]; tensor += gridDim.x) {
    const float newest = *k.amax().at(tensor);
    float largest = 0;
#pragma unroll 1
    for (i64 end = history.shape[1]; end > 0; end -= K::kThreads) {
      const i64 age = end - K::kThreads + threadIdx.x;
      const float entry = age > 0 ? *history.at(tensor, age - 1) : newest;
      __syncthreads();  // A neighbour is about to overwrite that entry.
      if (age >= 0) *history.at(tensor, age) = entry;
      largest = max_abs(largest, entry);
    }
    largest = group_max<K::kThreads, K::kThreads>(largest);
    if (threadIdx.x == 0) update_multiplier(k, tensor, newest, largest);
  }
}
