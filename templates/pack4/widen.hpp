#pragma once

#include "base/formats.hpp"

// The instructions that widen weights, each with portable code that gives its bits.

// The first four elements of a word, and the other four.
struct Widened {
  u32 low, high;
};

constexpr u32 kEachByte = 0x01010101, kSignBits = 0x80 * kEachByte;

// Each of the four low nibbles of `choices`, which must be less than 8, picks a byte of the table.
KJ_FN u32 look_up_bytes(u32 table_low, u32 table_high, u32 choices) {
  u32 bytes = 0;
#ifdef __CUDACC__
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(table_low), "r"(table_high), "r"(choices));
#else
  const u64 table = u64(table_high) << 32 | table_low;
  for (int i = 0; i < 4; ++i) bytes |= u32(u8(table >> 8 * (choices >> 4 * i & 7))) << 8 * i;
#endif
  return bytes;
}

KJ_FN u32 byte_distances(u32 a, u32 b) {
  u32 bytes = 0;
#ifdef __CUDACC__
  asm("vabsdiff4.u32.u32.u32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(a), "r"(b), "r"(0));
#else
  for (int at = 0; at < 32; at += 8) bytes |= u32(__builtin_abs(u8(a >> at) - u8(b >> at))) << at;
#endif
  return bytes;
}
