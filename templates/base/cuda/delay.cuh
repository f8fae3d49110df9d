#pragma once

#include "base/base.hpp"

// Nothing, except in the race hunt's builds (docs/testing.md). There it stands round every barrier, and holds
// a warp up for as much as 2 µs. Each launch picks a quarter of its warps to be held up often.
#ifdef KJ_DELAYS

KJ_FN void random_delay() {
  u64 grid;
  u32 time;
  asm volatile("mov.u64 %0, %%gridid; mov.u32 %1, %%clock;" : "=l"(grid), "=r"(time));
  const auto mixed = [](u32 bits) { return (bits * 0x9e3779b1 ^ bits * 0x9e3779b1 >> 15) * 0x85ebca6b; };
  const bool is_slow = mixed(u32(grid) << 12 ^ blockIdx.x % 8 << 5 ^ threadIdx.x / 32) >> 30 == 0;
  const u32 lot = mixed(time);
  asm volatile("{.reg .pred p; setp.lt.u32 p, %0, %1; @p nanosleep.u32 %2;}" ::"r"(lot >> 26),
               "r"(is_slow ? 16 : 1), "r"(lot >> 8 & 2047)
               : "memory");
}

__device__ u32 scattered[1 << 20];

// Now and then, stores that hold up the warp's next loads from shared memory.
KJ_FN void random_traffic() {
  u32 time;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(time));
  const u32 lot = time * 0x9e3779b1;
#pragma unroll
  for (u32 i = 0; i < 16; ++i) {
    asm volatile("{.reg .pred p; setp.eq.u32 p, %0, 0; @p st.global.u32 [%1], %0;}" ::"r"(lot >> 30),
                 "l"(&scattered[lot % 2048 + threadIdx.x % 32 * 32768 + i * 2048])
                 : "memory");
  }
}

#define __syncthreads() (random_delay(), __syncthreads(), random_delay())

#else

KJ_FN void random_delay() {}
KJ_FN void random_traffic() {}

#endif
