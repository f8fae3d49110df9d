#pragma once

#include "base/cuda/grid.cuh"
#include "base/cuda/shared_memory.cuh"

// Warpgroup MMA, with operands of 8 or 16 bits. Either way an instruction takes 32 bytes of each row. It is
// generated, for its list of registers (compiler/emit/mma.cpp).

// Where a thread's i-th accumulator lies among its warpgroup's 64 rows. mma.sync lays its own out alike.
KJ_FN u32 fragment_row(int i) { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + i / 2 % 2 * 8; }
KJ_FN int fragment_column(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

// Only a descriptor's low word varies: an address, in units of 16 bytes. The high one says: rows of 128
// bytes, swizzled, in groups of eight that lie 1024 bytes apart.
KJ_FN u32 descriptor_address(u32 address) { return (address & 0x3ffff) >> 4; }
KJ_FN u64 tile_descriptor(u32 low) {
  u64 descriptor;
  asm("mov.b64 %0, {%1, 0x40000040};" : "=l"(descriptor) : "r"(low));
  return descriptor;
}

// Of a 16-bit operand whose rows are summed over. Its columns go on, 64 at a time, every kPitch bytes.
template <u32 kPitch>
KJ_FN u64 transposed_descriptor(u32 low) {
  return tile_descriptor(low + (kPitch / 16 << 16));
}

KJ_FN void begin_mma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
KJ_FN void commit_mma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
KJ_FN void wait_for_mma() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}
