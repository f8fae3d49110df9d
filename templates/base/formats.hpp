#pragma once

#include "base/base.hpp"

// Number formats. Narrowing rounds to nearest even and gives one NaN, all ones but the sign. The FP8
// formats saturate, infinities too. The portable code gives the bits of the GPU's instructions.

struct f16 {
  u16 bits;
  static constexpr int kMantissa = 10, kBias = 15;
  static constexpr u32 kLargestCode = 0x7bff;
};

struct bf16 {
  u16 bits;
  static constexpr int kMantissa = 7, kBias = 127;
  static constexpr u32 kLargestCode = 0x7f7f;
};

struct e4m3 {
  u8 bits;
  static constexpr int kMantissa = 3, kBias = 7;
  static constexpr u32 kLargestCode = 0x7e;
};

struct e5m2 {
  u8 bits;
  static constexpr int kMantissa = 2, kBias = 15;
  static constexpr u32 kLargestCode = 0x7b;
};

template <class T>
constexpr float kLargest = 0x1.fffffep127f;
template <>
constexpr float kLargest<bf16> = 0x1.fep127f;
template <>
constexpr float kLargest<f16> = 65504;
template <>
constexpr float kLargest<e4m3> = 448;
template <>
constexpr float kLargest<e5m2> = 57344;

#ifdef __CUDACC__

KJ_FN u32 bits_of(float value) { return __float_as_uint(value); }
KJ_FN float float_of(u32 bits) { return __uint_as_float(bits); }
KJ_FN float fused(float a, float b, float c) { return __fmaf_rn(a, b, c); }
// The larger of `amax` and |value|, skipping a NaN.
KJ_FN float max_abs(float amax, float value) { return fmaxf(amax, fabsf(value)); }

KJ_FN float widen(bf16 value) { return float_of(u32(value.bits) << 16); }
KJ_FN float widen(f16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}
KJ_FN float widen(e5m2 value) { return widen(f16{u16(value.bits << 8)}); }
KJ_FN float widen(e4m3 value) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(u16(value.bits)));
  return widen(f16{u16(halves)});
}

// Two values, `low` in the low bits. The instructions take the high one first.
template <class T>
KJ_FN u32 narrow_pair(float low, float high) {
  u32 wide = 0;
  u16 bytes = 0;
  if constexpr (kSame<T, bf16>) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(wide) : "f"(high), "f"(low));
  if constexpr (kSame<T, f16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(wide) : "f"(high), "f"(low));
  if constexpr (kSame<T, e4m3>)
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
  if constexpr (kSame<T, e5m2>)
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
  return sizeof(T) == 1 ? bytes : wide;
}

template <class T>
KJ_FN T narrow(float value) {
  if constexpr (kSame<T, f32>) {
    return value;
  } else {
    return T{decltype(T::bits)(narrow_pair<T>(value, 0))};
  }
}

#else

KJ_FN u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
KJ_FN float float_of(u32 bits) { return __builtin_bit_cast(float, bits); }
KJ_FN float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
// On the bits, since LLVM vectorizes a reduction over integers.
KJ_FN float max_abs(float amax, float value) {
  const u32 magnitude = bits_of(value) & 0x7fffffff;
  return float_of(greater(bits_of(amax), magnitude > 0x7f800000 ? 0 : magnitude));
}

KJ_FN float widen(bf16 value) { return float_of(u32(value.bits) << 16); }

template <class T>
KJ_FN float widen(T value) {
  constexpr u32 kSign = 1U << (8 * sizeof(T) - 1);
  const u32 code = value.bits & (kSign - 1);
  u32 bits = (code << (23 - T::kMantissa)) + ((127 - T::kBias) << 23);
  if (code < (1U << T::kMantissa))
    bits = bits_of(float(code) * float_of((128 - T::kBias - T::kMantissa) << 23));
  if (code > T::kLargestCode) bits = code == T::kLargestCode + 1 && !kSame<T, e4m3> ? 0x7f800000 : 0x7fffffff;
  return float_of(bits | ((value.bits & kSign) ? 0x80000000 : 0));
}

template <class T>
KJ_FN T narrow(float value) {
  if constexpr (kSame<T, f32>) {
    return value != value ? float_of(0x7fffffff) : value;
  } else {
    constexpr int kDropped = 23 - T::kMantissa;
    constexpr u32 kSign = 1U << (8 * sizeof(T) - 1);
    constexpr u32 kRebias = (127 - T::kBias) << 23;
    const u32 magnitude = bits_of(value) & 0x7fffffff;
    u32 code = (magnitude - kRebias + (1U << (kDropped - 1)) - 1 + ((magnitude >> kDropped) & 1)) >> kDropped;
    if (kRebias != 0 && magnitude < kRebias + (1 << 23)) {
      // Adding a number whose last place is the subnormals' step makes the adder do the rounding.
      constexpr u32 kShifter = kRebias + ((kDropped + 1) << 23);
      code = bits_of(float_of(magnitude) + float_of(kShifter)) - kShifter;
    }
    code = lesser(code, T::kLargestCode + (sizeof(T) == 1 ? 0 : 1)) | (bits_of(value) >> 31 ? kSign : 0);
    return T{decltype(T::bits)(value != value ? kSign - 1 : code)};
  }
}

#endif

KJ_FN float widen(float value) { return value; }
