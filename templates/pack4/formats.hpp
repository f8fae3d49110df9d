#pragma once

#include "pack4/widen.hpp"

// The formats of 4-bit weights, each with a row in compiler/ops/pack4/formats.cpp. A format has the order of
// bits that makes widening cheapest, so the way into a word of eight codes stands beside the way out:
//
//   place(code, i)            The bits of a word that hold its element i.
//   factor(scale)             A group's scale as a number, unless it always folds into the weights.
//   kExponents                Whether scales are powers of two, a part of which moves to the row's scale.
//   kRowScale                 Otherwise the row's scale, unless the format has one for the tensor.
//   kInPairs                  Whether a word has one thread's Pairs, in place of what FP8 tokens need.
//   kRecodes                  Whether packing stores recode(code, scale) and recode(scale) in their place.
// For FP8 tokens:
//   widen(word, term)         A word's elements as e4m3, exactly, given the group's exponent or its zero.
// For tokens of the 16-bit type T:
//   pairs<T>(words, zero)     A thread's elements, exactly, but for their group's scale.
//   scale_pair<T>(scales, i)  Scale i of a step in both halves of a word, where it folds into the weights.
//   kPairScale                A further factor of the row's scale.

enum class Packing { none, mxfp4, int4, nvfp4 };

constexpr u32 kDefaultZero = 8, kLargestZero = 16;  // Of a format that may have zeros.

template <Packing>
struct PackedFormat;

template <class K>
using FormatOf = PackedFormat<K::kPacking>;

// A word holds what one thread gives an FP8 wgmma: for thread t, elements 4t to 4t + 3 of 32, and the four
// that lie 16 further on. The Pairs of thread t are in half t % 2 of those fours, in the words of two
// threads.
struct PairWords {
  u32 first, second;  // Of the threads t / 2 and 2 + t / 2.
  u32 half;
};

// Scales are exponents with a bias of 127. Those from kLeastFolded to kMostFolded fold into the e4m3 code,
// and packing moves each row's largest to kMostFolded. So nearly all of a checkpoint's fold.
template <>
struct PackedFormat<Packing::mxfp4> {
  static constexpr bool kExponents = true, kInPairs = false, kRecodes = false;
  static constexpr float kPairScale = 1;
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

  template <class T>
  KJ_FN static Pairs pairs(PairWords words, u32 /*zero*/) {
    const u32 magnitudes =
        look_up_bytes(words.first, words.second, 0x6240 + 0x1111 * words.half) & 0x77 * kEachByte;
    const u32 signs = look_up_bytes(words.first, words.second, 0x5410 + 0x2222 * words.half);
    Pairs pairs;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      // The two bytes of 0, 0.5, 1, 1.5 and 2, 3, 4, 6.
      const u32 choices = magnitudes >> 16 * i;
      const u32 low = kSame<T, f16> ? 0 : look_up_bytes(0xc0800000, 0xc0804000, choices);
      u32 high = kSame<T, f16> ? look_up_bytes(0x3e3c3800, 0x46444240, choices)
                               : look_up_bytes(0x3f3f3f00, 0x40404040, choices);
      high |= signs << 4 * i & kSignBits;
      pairs.of[2 * i] = look_up_bytes(low, high, 0x5140);
      pairs.of[2 * i + 1] = look_up_bytes(low, high, 0x7362);
    }
    return pairs;
  }

  template <class T>
  KJ_FN static u32 scale_pair(const u8* scales, int i) {
    static_assert(kSame<T, bf16>, "f16 lacks the range");
    return greater(u32(scales[i]) << 7, 0x40U) * kEachHalf;
  }

  // 2^(scale - 127), also where that is subnormal.
  KJ_FN static float factor(int scale) { return float_of(scale > 0 ? scale << 23 : 0x400000 >> -scale); }
};

// The e4m3 byte n is n / 512 for any n up to 16, so a distance from the zero needs no table.
template <>
struct PackedFormat<Packing::int4> {
  static constexpr bool kExponents = false, kInPairs = false, kRecodes = false;
  static constexpr float kRowScale = 512, kPairScale = 1 / kRowScale;

  KJ_FN static u32 place(u32 code, int i) { return code << (i % 4 * 8 + i / 4 * 4); }

  KJ_FN static Widened widen(u32 word, u32 zero) {
    const u32 zeros = zero * kEachByte;
    const auto less_zero = [&](u32 codes) {
      return byte_distances(codes, zeros) | (~(codes + kSignBits - zeros) & kSignBits);
    };
    return {less_zero(word & 0x0f * kEachByte), less_zero(word >> 4 & 0x0f * kEachByte)};
  }

  // A code goes into the last bits of the power of two from which T counts in ones.
  template <class T>
  KJ_FN static Pairs pairs(PairWords words, u32 zero) {
    constexpr u32 kBase = (T::kBias + T::kMantissa) << T::kMantissa;
    const u32 word = look_up_bytes(words.first, words.second, 0x5140 + 0x2222 * words.half);
    Pairs pairs;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const u32 codes = and_or(word >> (j % 2 * 8 + j / 2 * 4), 0xf * kEachHalf, kBase * kEachHalf);
      pairs.of[j] = pair_difference<T>(codes, (kBase + zero) * kEachHalf);
    }
    return pairs;
  }

  template <class T>
  KJ_FN static u32 scale_pair(const T* scales, int i) {
    return scales[i].bits * kEachHalf;
  }

  KJ_FN static float factor(auto scale) { return ::widen(scale); }
};

// e2m1 codes with e4m3 scales. Their products are exact in both 16-bit types, and not in FP8.
//
// A code's three bits become the last two of an exponent and the first of a mantissa. That is the code's
// value times the type's least normal number, and the scale is large enough to undo all but kPairScale of it.
template <>
struct PackedFormat<Packing::nvfp4> {
  static constexpr bool kExponents = false, kInPairs = true, kRecodes = true;
  static constexpr float kPairScale = 128;

  // Three pairs are a shift away from their place in bf16. The fourth has the bits that are left.
  KJ_FN static u32 place(u32 code, int i) {
    const u32 sign = code >> 3, whole = sign << 15 | (code & 7) << 6;
    const u32 scattered = (code & 1) << 14 | sign << 13 | (code & 6) << 9;
    return (i < 6 ? whole >> i / 2 * 3 : scattered) << i % 2 * 16;
  }

  // A stored scale has no sign and no zero, so its codes take those over.
  KJ_FN static u32 recode(u32 code, e4m3 scale) {
    return widen(scale) == 0 ? 0 : code ^ (scale.bits >> 7 << 3);
  }
  // The five bits of exponent and three of mantissa that the scale times kPairScale has in f16.
  KJ_FN static e4m3 recode(e4m3 scale) { return {u8(narrow<f16>(widen(scale) * kPairScale).bits >> 7)}; }

  template <class T>
  KJ_FN static Pairs pairs(PairWords words, u32 /*zero*/) {
    const u32 word = words.first, gathered = (word >> 8 & 0x6c * kEachHalf) * 0x421;
    Pairs pairs{{word, word << 3, word << 6, gathered}};
#pragma unroll
    for (u32& pair : pairs.of) {
      pair &= 0x81c0 * kEachHalf;
      if constexpr (kSame<T, f16>) pair = pair * 9 & 0x8e00 * kEachHalf;
    }
    return pairs;
  }

  // Two scales of a word are moved together. bf16 has three more bits of exponent, which are set.
  template <class T>
  KJ_FN static u32 scale_pair(const e4m3* scales, int i) {
    constexpr int kShift = T::kMantissa - 3;
    const u32 word = two_bytes_at(&scales[i & ~3]) | u32(two_bytes_at(&scales[(i & ~3) + 2])) << 16;
    const u32 two = and_or(i % 2 == 0 ? word << kShift : word >> (8 - kShift), (0xff << kShift) * kEachHalf,
                           kSame<T, bf16> ? 0x7000 * kEachHalf : 0);
    return half_twice(two, i / 2 % 2);
  }
};
