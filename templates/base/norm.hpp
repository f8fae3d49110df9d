#pragma once

#include "base/formats.hpp"

// RMSNorm. The GPU's instructions are approximate, so targets may differ in the last bits of float32.

KJ_FN float inverse_rms(float sum_of_squares, int count, float eps) {
  const float mean = fused(sum_of_squares, 1.0f / count, eps);
#ifdef __CUDACC__
  float inverse;
  asm("rsqrt.approx.f32 %0, %1;" : "=f"(inverse) : "f"(mean));
  return inverse;
#else
  return 1 / __builtin_sqrtf(mean);
#endif
}

// What RMSNorm makes of a weight.
template <class K>
KJ_FN float gain_of(float weight) {
  return K::kOnePlus ? 1 + weight : weight;
}
