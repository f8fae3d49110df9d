#pragma once

#include "pack4/widen.hpp"

// The formats of 4-bit weights, each with a row in compiler/ops/pack4/formats.cpp. A format has the order of
// bits that makes widening cheapest, so the way into a word of eight codes stands beside the way out:
//
//   place(code, i)      The bits of a word that hold its element i.
//   widen(word, term)   Its elements as e4m3, exactly. The term is the group's exponent, or else its zero.
//   factor(scale)       A group's scale as a number.
//   kExponents          Whether scales are powers of two. Packing then moves a part of them to the row's scale.
//   kRowScale           Otherwise, the row's scale.

enum class Packing { none, mxfp4, int4 };

template <Packing>
struct PackedFormat;

template <class K>
using FormatOf = PackedFormat<K::kPacking>;

// Scales are exponents with a bias of 127. Those from kLeastFolded to kMostFolded fold into the e4m3 code,
// and packing moves each row's largest to kMostFolded. So nearly all of a checkpoint's fold.
template <>
struct PackedFormat<Packing::mxfp4> {
  static constexpr bool kExponents = true;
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
template <>
struct PackedFormat<Packing::int4> {
  static constexpr bool kExponents = false;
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

  KJ_FN static float factor(auto scale) { return ::widen(scale); }
};
