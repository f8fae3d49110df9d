#pragma once

// Templates include nothing but each other: headers are most of what NVRTC would spend its time on.

#ifdef __CUDACC__
#define KJ_FN __device__ __forceinline__
#else
#define KJ_FN inline __attribute__((always_inline))
#endif

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i32 = int;
using i64 = long long;
using f32 = float;

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <bool kFirst, class First, class Second>
struct Selection {
  using Type = First;
};
template <class First, class Second>
struct Selection<false, First, Second> {
  using Type = Second;
};
template <bool kFirst, class First, class Second>
using Select = typename Selection<kFirst, First, Second>::Type;

template <class T>
KJ_FN constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
KJ_FN constexpr T greater(T a, T b) {
  return b > a ? b : a;
}

template <class T>
KJ_FN constexpr T clamp(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

// For values of 0 or more.
KJ_FN constexpr i64 ceil_div(i64 value, i64 divisor) { return u64(value + divisor - 1) / u64(divisor); }

// Takes the innermost coordinate off a flat index. Extents are mostly constants, and then this is no
// division.
KJ_FN i64 peel(i64& index, i64 extent) {
  const i64 outer = u64(index) / u64(greater<i64>(extent, 1));
  const i64 inner = index - outer * extent;
  index = outer;
  return inner;
}

// The generator fills these from literals, so after inlining only named dimensions cost registers.
template <class T, int kRank>
struct View {
  T* data;
  i64 shape[kRank];
  i64 stride[kRank];

  // Indices left out at the end are 0.
  template <class... Index>
  KJ_FN T* at(Index... index) const {
    int axis = 0;
    i64 offset = 0;
    ((offset += i64(index) * stride[axis++]), ...);
    return data + offset;
  }
};
