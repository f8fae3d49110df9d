#pragma once

#include "base/formats.hpp"

// From a block's largest magnitude to its scale. Every step is one IEEE float32 operation, in the order
// that docs/quantize.md gives: the rivals' bits depend on it.

enum class Rule { multiplier, divisor, reciprocal, given, delayed };

struct Scaling {
  float scale;   // What is stored.
  float factor;  // What values are multiplied by or, under Rule::divisor, divided by.
};

KJ_FN float power_of_two_below(float value) { return float_of(bits_of(value) & 0xff800000); }

KJ_FN float power_of_two_above(float value) {
  const bool subnormal = value < 0x1p-126f;
  const float rounded = float_of((bits_of(subnormal ? value * 0x1p24f : value) + 0x7fffff) & 0xff800000);
  return subnormal ? rounded * 0x1p-24f : rounded;
}

// What is scaled and cast in place of x. The cast would saturate an infinity, but it keeps a NaN.
template <class K>
KJ_FN float value_to_cast(float x) {
  return K::kInfToNan ? fused(x, 0, x) : x;  // Exact for every finite x, and -0 stays -0.
}

template <class K>
KJ_FN Scaling scaling_for(const K& k, float amax) {
  if constexpr (K::kRule == Rule::given) {
    const float scale = *k.tensor_scale().data;
    return {scale, 1.0f / scale};
  } else if constexpr (K::kRule == Rule::delayed) {
    const float m = *k.multiplier().data;
    return {1.0f / m, m};
  } else {
    constexpr float kTop = kLargest<typename K::Out>;
    float a = greater(amax, K::kAmaxFloor);
    if constexpr (K::kHasScaleUb) a = lesser(a, *k.scale_ub().data);

    if constexpr (K::kRule == Rule::multiplier) {
      float m = a == 0 || a > kLargest<f32> ? 1.0f : kTop / a;
      if (m > kLargest<f32>) m = kLargest<typename K::In>;
      if (K::kPow2) m = power_of_two_below(m);
      return {1.0f / m, m};
    } else {
      float s = K::kRule == Rule::divisor ? a / kTop : a * (1.0f / kTop);
      if (K::kPow2) s = power_of_two_above(s);
      return {s, K::kRule == Rule::divisor ? s : 1.0f / s};
    }
  }
}
