#pragma once

#include "base/cuda/grid.cuh"
#include "moe/moe.hpp"

// A counting sort of the choices, by blocks that never meet: each counts them all, and places its own share.
// The order within an expert varies from run to run.

template <class K>
KJ_FN int sorters(const K& k) {
  return lesser<int>(ceil_div(choices(k), 2048), 32);
}

// Calls visit(choice, expert) over the block's threads, with several loads in flight.
template <class K, class Visit>
KJ_FN void for_each_choice(const K& k, int first, int end, Visit visit) {
  constexpr int kHeld = 16;
  if (end - first <= K::kThreads) {  // Then latency counts, and that is mostly the length of the code.
    if (first + threadIdx.x < end) visit(first + threadIdx.x, expert_of(k, first + threadIdx.x));
    return;
  }
  for (first += threadIdx.x; first < end; first += kHeld * K::kThreads) {
    int experts[kHeld];
#pragma unroll
    for (int i = 0; i < kHeld; ++i) experts[i] = expert_of(k, lesser(first + i * K::kThreads, end - 1));
#pragma unroll
    for (int i = 0; i < kHeld; ++i) {
      if (first + i * K::kThreads < end) visit(first + i * K::kThreads, experts[i]);
    }
  }
}

// Of the values in the block's earlier threads.
template <int kThreads>
KJ_FN int sum_before(int value) {
  __shared__ int of_warp[kThreads / 32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int sum = running_total(value);
  if (lane == 31) of_warp[warp] = sum;
  __syncthreads();
  return sum - value + __reduce_add_sync(kAllLanes, lane < warp ? of_warp[lane] : 0);
}

template <class K>
KJ_FN void sort_share(const K& k, int sorter) {
  constexpr int kEach = ceil_div(K::kExperts, K::kThreads);
  // Of each expert: the choices before this share, and the rest. Then `next` is the next place to give.
  __shared__ int next[kEach * K::kThreads], rest[kEach * K::kThreads];
  const int share = (choices(k) + sorters(k) - 1) / sorters(k), first = sorter * share,
            own = threadIdx.x * kEach;
  __syncthreads();  // An earlier share has been placed.
  for (int i = own; i < own + kEach; ++i) next[i] = rest[i] = 0;
  __syncthreads();
  // Each block begins with its own share, so that the others then find it in L2.
#pragma unroll 1
  for (int earlier = 0; earlier < 2; ++earlier) {
    for_each_choice(k, earlier ? 0 : first, earlier ? first : choices(k), [&](int, int expert) {
      if (expert >= 0) atomicAdd((earlier ? next : rest) + expert, 1);
    });
  }
  __syncthreads();

  int total = 0;
  for (int i = own; i < own + kEach; ++i) total += next[i] + rest[i];
  for (int i = own, start = sum_before<K::kThreads>(total); i < own + kEach; ++i) {
    const int count = next[i] + rest[i];
    if (sorter == 0 && i < K::kExperts) *k.counts().at(i) = count;
    next[i] += start;
    start += count;
  }
  __syncthreads();
  for_each_choice(k, first, lesser(first + share, choices(k)), [&](int choice, int expert) {
    store_place(k, choice, expert < 0 ? -1 : atomicAdd(&next[expert], 1));
  });
}
