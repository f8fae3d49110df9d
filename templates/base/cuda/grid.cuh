#pragma once

#include "base/cuda/delay.cuh"
#include "base/formats.hpp"

// Programmatic dependent launch. A kernel may start while its predecessor on the stream still runs, so it
// must wait before it reads anything but constant weights, and before it writes at all. The memory
// clobber keeps loads below the wait only so long as no pointer is __restrict__ and none goes to __ldg.
KJ_FN void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
  random_delay();
}

// Another library's successor may read weights, scales or a KV cache before its own wait. So a kernel that
// writes those never calls this, and the others call it only after their own wait: any sooner, and the
// successor would run beside the kernel two back.
template <class K>
KJ_FN void let_successor_start([[maybe_unused]] const K& k) {
#if __CUDA_ARCH__ >= 900
  if (k.overlap) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

template <class K>
KJ_FN void begin_after_predecessor(const K& k) {
  wait_for_predecessor();
  let_successor_start(k);
}

// Keeps the compiler from moving what makes or uses these values across this point.
template <int kCount>
KJ_FN void pin(float (&registers)[kCount]) {
#pragma unroll
  for (float& value : registers) asm volatile("" : "+f"(value)::"memory");
}

template <int kCount>
KJ_FN void pin(u32 (&registers)[kCount]) {
#pragma unroll
  for (u32& value : registers) asm volatile("" : "+r"(value)::"memory");
}

constexpr u32 kAllLanes = 0xffffffff;

// Through a shuffle, so that the compiler knows it to be the same in all lanes. Code that branches on it then
// keeps its uniform registers, and needs no second copy for a warp that has diverged.
KJ_FN u32 warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }

// Transposes two by two words, between the lanes that differ in `bit`.
KJ_FN void trade(u32& low, u32& high, int bit) {
  const bool upper = threadIdx.x & bit;
  const u32 got = __shfl_xor_sync(kAllLanes, upper ? low : high, bit);
  low = upper ? got : low, high = upper ? high : got;
}

// Of eight by eight 16-bit elements, of which each lane has two neighbours.
KJ_FN u32 transposed_matrix(u32 pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// A running total over the lanes that stops at `most`.
KJ_FN u32 running_total(u32 value, u32 most = ~0U) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const u32 below = __shfl_up_sync(kAllLanes, value, distance);
    if (threadIdx.x % 32 >= distance) value = min(value + below, most);
  }
  return value;
}

// The largest of non-negative values over kGroup consecutive threads, a power of two. Every thread of the
// block must call it.
template <int kGroup, int kThreads>
KJ_FN float group_max(float value) {
  if constexpr (kGroup < 32) {
#pragma unroll
    for (int mask = kGroup / 2; mask > 0; mask /= 2)
      value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, mask));
    return value;
  } else {
    u32 bits = __reduce_max_sync(kAllLanes, bits_of(value));  // Their bits order as they do.
    if constexpr (kGroup > 32) {
      constexpr int kWarps = kGroup / 32;
      __shared__ u32 warp_max[kThreads / 32];
      if (threadIdx.x % 32 == 0) warp_max[threadIdx.x / 32] = bits;
      __syncthreads();
      bits = __reduce_max_sync(kAllLanes, warp_max[threadIdx.x / kGroup * kWarps + threadIdx.x % kWarps]);
      __syncthreads();  // Before the next call overwrites it.
    }
    return float_of(bits);
  }
}

// The same for a sum, which every thread gets with the same bits.
template <int kGroup, int kThreads>
KJ_FN float group_sum(float value) {
#pragma unroll
  for (int mask = lesser(kGroup, 32) / 2; mask > 0; mask /= 2)
    value += __shfl_xor_sync(kAllLanes, value, mask);
  if constexpr (kGroup > 32) {
    constexpr int kWarps = kGroup / 32;
    __shared__ float warp_sum[kThreads / 32];
    if (threadIdx.x % 32 == 0) warp_sum[threadIdx.x / 32] = value;
    __syncthreads();
    value = group_sum<kWarps, kThreads>(warp_sum[threadIdx.x / kGroup * kWarps + threadIdx.x % kWarps]);
    __syncthreads();
  }
  return value;
}
