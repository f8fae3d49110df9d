#pragma once

#include "base/cuda/grid.cuh"
#include "moe/moe.hpp"

// Calls visit(choice, expert) over the block's threads, with several loads in flight.
template <class K, class Visit>
KJ_FN void for_each_choice(const K& k, Visit visit) {
  constexpr int kHeld = 8;
  for (int first = threadIdx.x; first < choices(k); first += kHeld * K::kThreads) {
    int experts[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) experts[i] = expert_of(k, first + i * K::kThreads);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (first + i * K::kThreads < choices(k)) visit(first + i * K::kThreads, experts[i]);
    }
  }
}

// By the whole block, into shared memory and into `counts`.
template <class K>
KJ_FN void count_choices(const K& k, int (&counts)[K::kExperts]) {
  for (int expert = threadIdx.x; expert < K::kExperts; expert += K::kThreads) counts[expert] = 0;
  __syncthreads();
  for_each_choice(k, [&](int, int expert) {
    if (expert >= 0) atomicAdd(&counts[expert], 1);
  });
  __syncthreads();
  for (int expert = threadIdx.x; expert < K::kExperts; expert += K::kThreads)
    *k.counts().at(expert) = counts[expert];
}

// A counting sort in one block. The order within an expert varies from run to run.
template <class K>
KJ_FN void moe_sort(const K& k) {
  static_assert(K::kThreads == 32 * 32 && K::kExperts <= K::kThreads);
  __shared__ int next[K::kExperts], of_warp[32];
  begin_after_predecessor(k);
  count_choices(k, next);

  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int count = threadIdx.x < K::kExperts ? next[threadIdx.x] : 0;
  int end = count;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int below = __shfl_up_sync(kAllLanes, end, distance);
    if (lane >= distance) end += below;
  }
  if (lane == 31) of_warp[warp] = end;
  __syncthreads();
  end += __reduce_add_sync(kAllLanes, lane < warp ? of_warp[lane] : 0);
  if (threadIdx.x < K::kExperts) next[threadIdx.x] = end - count;
  __syncthreads();

  for_each_choice(k, [&](int choice, int expert) {
    k.places().data[choice] = expert < 0 ? -1 : atomicAdd(&next[expert], 1);
  });
}
