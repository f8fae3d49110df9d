#pragma once

#include "base/cuda/delay.cuh"

// The launch's dynamic shared memory. Swizzled tiles need this alignment.
template <class Layout, int kBytes>
KJ_FN Layout& shared_as() {
  static_assert(sizeof(Layout) <= kBytes, "the planner's size is out of step with this layout");
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return *reinterpret_cast<Layout*>(dynamic_shared);
}

KJ_FN u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Where TMA's swizzle puts an offset in a tile whose rows have kSpan bytes.
template <int kSpan>
KJ_FN u32 swizzled(u32 offset) {
  return offset ^ (offset >> 7 & (kSpan / 16 - 1)) << 4;
}

// Reads `wanted` of kBytes from global memory, and fills the rest with zeros.
template <int kBytes>
KJ_FN void copy_async(u32 to, const void* from, u32 wanted = kBytes) {
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(wanted)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(to), "l"(from), "r"(wanted),
                 "n"(kBytes)
                 : "memory");
  }
}

// Four matrices of 8 rows by 16 bytes. Each lane names one of their rows. Transposing moves pairs of bytes.
template <bool kTranspose = false>
KJ_FN void load_matrices(u32 (&to)[4], u32 row) {
  if constexpr (kTranspose) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row)
                 : "memory");
  }
}

// Named barriers. Number 0 is that of __syncthreads.
KJ_FN void sync_threads(u32 barrier, u32 threads) {
  random_delay();
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
  random_delay();
}
KJ_FN void sync_warpgroup() { sync_threads(1 + threadIdx.x / 128, 128); }
KJ_FN void signal_threads(u32 barrier, u32 threads) {
  random_delay();
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
