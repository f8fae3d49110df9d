#pragma once

#include "base/formats.hpp"

// From a word of eight 4-bit codes to eight e4m3 bytes, exactly. Each format has the order of bits that
// makes this cheapest, so the way there stands beside the way back.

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

// Scales are exponents with a bias of 127. Those from kLeastFolded to kMostFolded fold into the e4m3 code,
// and packing moves each row's largest to kMostFolded. So nearly all of a checkpoint's fold.
struct Mxfp4 {
  static constexpr u32 kOne = 127, kNan = 255;
  static constexpr u32 kLeastFolded = 122,
                       kMostFolded = 133;  // 0.5 becomes the least normal e4m3, and 6 becomes 384.

  // Nibble i has the magnitude of element i. Its sign is where a mask, or a shift and a mask, finds it.
  KJ_FN static u32 place(u32 code, int i) {
    return (code & 7) << 4 * i | code >> 3 << (i % 4 * 8 + (i < 4 ? 7 : 3));
  }

  // Of four scales, one in each byte. A borrow between bytes only comes from one that does not fold.
  KJ_FN static bool all_fold(u32 scales) {
    const u32 from_least = scales - kLeastFolded * kEachByte;
    const u32 from_most = scales - (kMostFolded - 15) * kEachByte;
    return ((from_least | from_most) & 0xf0 * kEachByte) == 0;
  }

  KJ_FN static Widened widen(u32 word, u32 folded_scale) {
    // The table of 0, 0.5, 1, 1.5 and 2, 3, 4, 6, with the scale added to each exponent but that of 0.
    const u32 low = 0x3c383000 + (folded_scale - kOne) * 0x08080800;
    const u32 high = 0x4c484440 + (folded_scale - kOne) * 0x08080808;
    const u32 magnitudes = word & 0x77 * kEachByte;
    return {look_up_bytes(low, high, magnitudes) | (word & kSignBits),
            look_up_bytes(low, high, magnitudes >> 16) | (word << 4 & kSignBits)};
  }

  // 2^(scale - 127), also where that is subnormal.
  KJ_FN static float factor(int scale) { return float_of(scale > 0 ? scale << 23 : 0x400000 >> -scale); }
};

// The e4m3 byte n is n / 512 for any n up to 16, so a distance from the zero needs no table.
struct Int4 {
  static constexpr u32 kDefaultZero = 8, kLargestZero = 16;
  static constexpr float kRowScale = 512;

  KJ_FN static u32 place(u32 code, int i) { return code << (i % 4 * 8 + i / 4 * 4); }

  KJ_FN static Widened widen(u32 word, u32 zero) {
    const u32 zeros = zero * kEachByte;
    const auto less_zero = [&](u32 codes) {
      return byte_distances(codes, zeros) | (~(codes + kSignBits - zeros) & kSignBits);
    };
    return {less_zero(word & 0x0f * kEachByte), less_zero(word >> 4 & 0x0f * kEachByte)};
  }
};
