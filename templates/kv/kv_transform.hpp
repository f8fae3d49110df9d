#pragma once

#include "base/norm.hpp"

// The arithmetic on one head of a part P: RMSNorm and RoPE of q or k, and the scaling before an FP8 cache.

template <class P>
KJ_FN float inverse_rms(float sum_of_squares) {
  return inverse_rms(sum_of_squares, P::kNormEnd - P::kNormBegin, P::kEps);
}

// The axis of `positions` that a frequency follows. Plain RoPE has only axis 0.
template <class P>
KJ_FN int axis_of(u32 frequency) {
  if constexpr (P::kAxes == 1) {
    return 0;
  } else if constexpr (P::kInterleaved) {
    const int axis = frequency % 3;
    return int(frequency) < 3 * (axis == 1 ? P::kSection1 : P::kSection2) ? axis : 0;
  } else {
    return (int(frequency) >= P::kSection0) + (int(frequency) >= P::kSection0 + P::kSection1);
  }
}

// Padding tokens carry stale positions, so every read of the table asks first.
template <class P>
KJ_FN bool in_table(const P& part, i64 position) {
  return u64(position) < u64(part.cos_sin().shape[0]);
}

KJ_FN void rotate(float& a, float& b, float cos, float sin) {
  const float first = fused(a, cos, -(b * sin));
  b = fused(b, cos, a * sin);
  a = first;
}

// A head's scale, in the form that `scaled` takes.
template <class P>
KJ_FN float factor_for(float scale) {
  return P::kDivides ? scale : 1 / scale;
}

template <class P>
KJ_FN float scaled(float value, float factor) {
  return P::kDivides ? value / factor : value * factor;
}
