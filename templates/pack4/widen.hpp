#pragma once

#include "base/formats.hpp"

// The instructions that widen weights, each with portable code that gives its bits.

// The first four elements of a word, and the other four.
struct Widened {
  u32 low, high;
};

// What one of the four threads that hold a row gives a 16-bit wgmma of 32 weights. For thread t, word j has
// elements 8j + 2t and 8j + 2t + 1. One instruction takes words 0 and 1, and the next the others.
struct Pairs {
  u32 of[4];
};

constexpr u32 kEachHalf = 0x00010001;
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

// Arithmetic on two numbers of the 16-bit type T in one word.

#ifdef __CUDACC__

KJ_FN u16 two_bytes_at(const void* aligned) { return *static_cast<const u16*>(aligned); }

// From C++ with two constants, this takes two instructions.
KJ_FN u32 and_or(u32 word, u32 mask, u32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

// In this form it costs no instruction: the one that uses it can select a half.
KJ_FN u32 half_twice(u32 pair, int half) {
  u16 halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[half]));
  return pair;
}

template <class T>
KJ_FN u32 pair_of(float low, float high) {
  return narrow_pair<T>(low, high);
}

template <class T>
KJ_FN u32 pair_product(u32 a, u32 b) {
  if constexpr (kSame<T, bf16>) asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  if constexpr (kSame<T, f16>) asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

template <class T>
KJ_FN u32 pair_difference(u32 a, u32 b) {
  if constexpr (kSame<T, bf16>) asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  if constexpr (kSame<T, f16>) asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Exactly, since both 16-bit types hold every FP8 number.
template <class T, class Code>
KJ_FN u32 pair_from_fp8(u16 codes) {
  u32 halves;
  if constexpr (kSame<Code, e4m3>) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(codes));
  if constexpr (kSame<Code, e5m2>) halves = look_up_bytes(codes, 0, 0x1404);
  return kSame<T, f16> ? halves : pair_of<T>(widen(f16{u16(halves)}), widen(f16{u16(halves >> 16)}));
}

#else

KJ_FN u16 two_bytes_at(const void* aligned) {
  const u8* bytes = static_cast<const u8*>(aligned);
  return bytes[0] | bytes[1] << 8;
}

KJ_FN u32 and_or(u32 word, u32 mask, u32 bits) { return (word & mask) | bits; }
KJ_FN u32 half_twice(u32 pair, int half) { return (pair >> 16 * half & 0xffff) * kEachHalf; }

template <class T>
KJ_FN u32 pair_of(float low, float high) {
  return narrow<T>(low).bits | u32(narrow<T>(high).bits) << 16;
}

template <class T>
KJ_FN float half_of(u32 pair, int half) {
  return widen(T{u16(pair >> 16 * half)});
}

template <class T>
KJ_FN u32 pair_product(u32 a, u32 b) {
  return pair_of<T>(half_of<T>(a, 0) * half_of<T>(b, 0), half_of<T>(a, 1) * half_of<T>(b, 1));
}

template <class T>
KJ_FN u32 pair_difference(u32 a, u32 b) {
  return pair_of<T>(half_of<T>(a, 0) - half_of<T>(b, 0), half_of<T>(a, 1) - half_of<T>(b, 1));
}

template <class T, class Code>
KJ_FN u32 pair_from_fp8(u16 codes) {
  return pair_of<T>(widen(Code{u8(codes)}), widen(Code{u8(codes >> 8)}));
}

#endif
