#pragma once

#include "common/formats.hpp"

constexpr int kPack = 8;

// Eight elements in registers, as they lie in memory. Index it with constants only, or it moves to the stack.
template <class T>
struct Pack {
  static constexpr int kPerWord = 4 / sizeof(T);
  static constexpr int kWords = kPack / kPerWord;
  u32 word[kWords];

  KJ_FN float operator[](int i) const {
    const u32 bits = word[i / kPerWord];
    if constexpr (kSame<T, f32>) {
      return float_of(bits);
    } else if constexpr (kSame<T, bf16>) {
      return float_of(i % 2 ? bits & 0xffff0000 : bits << 16);
    } else {
      return widen(T{decltype(T::bits)(bits >> (i % kPerWord * 8 * sizeof(T)))});
    }
  }
};

// Narrows value(0) to value(7).
template <class T, class Values>
KJ_FN Pack<T> make_pack(Values value) {
  Pack<T> pack;
#pragma unroll
  for (int w = 0; w < pack.kWords; ++w) {
    const int i = w * pack.kPerWord;
    if constexpr (sizeof(T) == 4) {
      pack.word[w] = bits_of(value(i));
    } else if constexpr (sizeof(T) == 2) {
      pack.word[w] = narrow_pair<T>(value(i), value(i + 1));
    } else {
      const u16 low = narrow_pair<T>(value(i), value(i + 1));
      const u16 high = narrow_pair<T>(value(i + 2), value(i + 3));
      asm("mov.b32 %0, {%1, %2};" : "=r"(pack.word[w]) : "h"(low), "h"(high));
    }
  }
  return pack;
}

// The first `count` elements, and zeros after them; `count` may be any number. Each access takes kWidth
// elements, which the planner picks to divide both the alignment and every possible count.
template <int kWidth, class T, class Count>
KJ_FN Pack<T> load_pack(const T* from, i64 stride, Count count) {
  constexpr int kBytes = kWidth * sizeof(T);
  Pack<T> pack{};
#pragma unroll
  for (int i = 0; i < kPack; i += kWidth) {
    u32* word = &pack.word[i / pack.kPerWord];
    const void* address = from + i * stride;
    if (i >= count) continue;
    if constexpr (kBytes == 16) {
      const uint4 v = *static_cast<const uint4*>(address);
      word[0] = v.x, word[1] = v.y, word[2] = v.z, word[3] = v.w;
    } else if constexpr (kBytes == 8) {
      const uint2 v = *static_cast<const uint2*>(address);
      word[0] = v.x, word[1] = v.y;
    } else if constexpr (kBytes == 4) {
      word[0] = *static_cast<const u32*>(address);
    } else {
      const u32 bits = kBytes == 2 ? *static_cast<const u16*>(address) : *static_cast<const u8*>(address);
      word[0] |= bits << (i * sizeof(T) % 4 * 8);
    }
  }
  return pack;
}

template <int kWidth, class T, class Count>
KJ_FN void store_pack(T* to, i64 stride, Count count, const Pack<T>& pack) {
  constexpr int kBytes = kWidth * sizeof(T);
#pragma unroll
  for (int i = 0; i < kPack; i += kWidth) {
    const u32* word = &pack.word[i / pack.kPerWord];
    void* address = to + i * stride;
    if (i >= count) continue;
    if constexpr (kBytes == 16) *static_cast<uint4*>(address) = {word[0], word[1], word[2], word[3]};
    if constexpr (kBytes == 8) *static_cast<uint2*>(address) = {word[0], word[1]};
    if constexpr (kBytes == 4) *static_cast<u32*>(address) = word[0];
    if constexpr (kBytes == 2) *static_cast<u16*>(address) = word[0] >> (i * sizeof(T) % 4 * 8);
    if constexpr (kBytes == 1) *static_cast<u8*>(address) = word[0] >> (i % 4 * 8);
  }
}

// For each element of a word the larger magnitude, with any sign. A NaN loses to a number.
template <class T>
KJ_FN u32 larger_magnitudes(u32 a, u32 b) {
  u32 larger;
  if constexpr (kSame<T, bf16>) asm("max.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
  if constexpr (kSame<T, f16>) asm("max.xorsign.abs.f16x2 %0, %1, %2;" : "=r"(larger) : "r"(a), "r"(b));
  if constexpr (kSame<T, f32>) larger = bits_of(fmaxf(fabsf(float_of(a)), fabsf(float_of(b))));
  return larger;
}

template <class T>
KJ_FN void keep_larger(Pack<T>& largest, const Pack<T>& pack) {
#pragma unroll
  for (int w = 0; w < pack.kWords; ++w) largest.word[w] = larger_magnitudes<T>(largest.word[w], pack.word[w]);
}

template <class T>
KJ_FN float pack_amax(Pack<T> pack) {
#pragma unroll
  for (int w = 1; w < pack.kWords; ++w) pack.word[0] = larger_magnitudes<T>(pack.word[0], pack.word[w]);
  return max_abs(max_abs(0, pack[0]), pack[pack.kPerWord - 1]);
}
