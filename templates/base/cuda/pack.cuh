#pragma once

#include "base/formats.hpp"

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

// Predicated in PTX: as C++ conditions these become branches, which cost issue slots and compile time.
#define KJ_IF(condition, instruction) "{.reg .pred p; setp.ne.b32 p, " condition ", 0; @p " instruction ";}"

// Leaves `w` alone unless wanted. Fewer than four bytes are zero-extended.
template <int kBytes>
KJ_FN void load_if(bool wanted, const void* from, u32* w) {
  if constexpr (kBytes == 16) {
    asm volatile(KJ_IF("%5", "ld.global.v4.b32 {%0, %1, %2, %3}, [%4]")
                 : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])
                 : "l"(from), "r"(int(wanted))
                 : "memory");
  } else if constexpr (kBytes == 8) {
    asm volatile(KJ_IF("%3", "ld.global.v2.b32 {%0, %1}, [%2]")
                 : "+r"(w[0]), "+r"(w[1])
                 : "l"(from), "r"(int(wanted))
                 : "memory");
  } else {
    asm volatile(KJ_IF("%2", "ld.global.u%3 %0, [%1]")
                 : "+r"(w[0])
                 : "l"(from), "r"(int(wanted)), "n"(8 * kBytes)
                 : "memory");
  }
}

template <int kBytes>
KJ_FN void store_if(bool wanted, void* to, const u32* w) {
  if constexpr (kBytes == 16) {
    asm volatile(KJ_IF("%1", "st.global.v4.b32 [%0], {%2, %3, %4, %5}")::"l"(to), "r"(int(wanted)), "r"(w[0]),
                 "r"(w[1]), "r"(w[2]), "r"(w[3])
                 : "memory");
  } else if constexpr (kBytes == 8) {
    asm volatile(KJ_IF("%1", "st.global.v2.b32 [%0], {%2, %3}")::"l"(to), "r"(int(wanted)), "r"(w[0]),
                 "r"(w[1])
                 : "memory");
  } else {
    asm volatile(KJ_IF("%1", "st.global.u%3 [%0], %2")::"l"(to), "r"(int(wanted)), "r"(w[0]), "n"(8 * kBytes)
                 : "memory");
  }
}

KJ_FN void prefetch(const void* from) { asm volatile("prefetch.global.L2 [%0];" ::"l"(from)); }

// From global memory, the first `count` elements and zeros after them; `count` may be any number. Each
// access takes kWidth elements, which the planner picks to divide both the alignment and every possible
// count.
template <int kWidth, int kMost = kPack, class T, class Count>
KJ_FN Pack<T> load_pack(const T* from, i64 stride, Count count) {
  constexpr int kBytes = kWidth * sizeof(T);
  Pack<T> pack{};
#pragma unroll
  for (int i = 0; i < kMost; i += kWidth) {
    u32 part = 0;
    load_if<kBytes>(i < count, from + i * stride, kBytes < 4 ? &part : &pack.word[i / pack.kPerWord]);
    if (kBytes < 4) pack.word[i / pack.kPerWord] |= part << (i * sizeof(T) % 4 * 8);
  }
  return pack;
}

template <int kWidth, int kMost = kPack, class T, class Count>
KJ_FN void store_pack(T* to, i64 stride, Count count, const Pack<T>& pack) {
  constexpr int kBytes = kWidth * sizeof(T);
#pragma unroll
  for (int i = 0; i < kMost; i += kWidth) {
    const u32 part = pack.word[i / pack.kPerWord] >> (i * sizeof(T) % 4 * 8);
    store_if<kBytes>(i < count, to + i * stride, kBytes < 4 ? &part : &pack.word[i / pack.kPerWord]);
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
