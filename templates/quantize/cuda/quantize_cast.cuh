#pragma once

#include "base/cuda/grid.cuh"
#include "base/cuda/pack.cuh"
#include "quantize/quantize.hpp"

// Out of line and rolled up: it is rare, and inlined divisions would double the time to compile.
template <class Out>
__device__ __noinline__ u32 divide_four(float4 x, float scale) {
  u32 codes = 0;
#pragma unroll 1
  for (int shift = 0; shift < 32; shift += 8, x = {x.y, x.z, x.w})
    codes |= narrow<Out>(x.x / scale).bits << shift;
  return codes;
}

// Scales and narrows the values of one block.
template <class K>
struct Caster {
  using Out = typename K::Out;
  float factor, inverse;

  KJ_FN explicit Caster(float factor)
      : factor(factor), inverse(K::kRule == Rule::divisor ? 1.0f / factor : 0) {}

  // For the whole warp.
  KJ_FN Caster of_lane(u32 lane) const {
    Caster other = *this;
    other.factor = __shfl_sync(kAllLanes, factor, lane);
    if (K::kRule == Rule::divisor) other.inverse = __shfl_sync(kAllLanes, inverse, lane);
    return other;
  }

  // With a correctly rounded reciprocal, one correction by the exact remainder gives the IEEE quotient
  // (Markstein), unless a step overflows or the remainder underflows. Within this range of scales that
  // happens only to quotients that narrow to zero.
  KJ_FN bool is_quick() const { return K::kRule != Rule::divisor || (factor > 0x1p-60f && factor < 0x1p60f); }

  template <class Values>
  KJ_FN Pack<Out> quick(Values value) const {
    return make_pack<Out>([&](int i) {
      float x = value(i);
      if constexpr (K::kRule != Rule::divisor) return x * factor;
      // Only a cap on the scale, or a given amax, lets x be so large that the quotient could overflow.
      if (K::kHasScaleUb || K::kTakesAmax)
        asm("min.NaN.xorsign.abs.f32 %0, %0, %1;" : "+f"(x) : "f"(factor * 0x1p17f));
      const float estimate = x * inverse;
      return fused(-fused(estimate, factor, -x), inverse, estimate);  // Negated so that -0 stays -0.
    });
  }

  template <class Values>
  KJ_FN Pack<Out> operator()(Values input) const {
    const auto value = [&](int i) { return value_to_cast<K>(input(i)); };
    if (is_quick()) return quick(value);
    return {divide_four<Out>({value(0), value(1), value(2), value(3)}, factor),
            divide_four<Out>({value(4), value(5), value(6), value(7)}, factor)};
  }
};

// The tensor's one scaling, from an operand or the partial maxima that quantize_amax left. For every thread
// of the block.
template <class K>
KJ_FN Scaling tensor_scaling(const K& k) {
  float amax = 0;
#pragma unroll
  for (int i = 0; i < K::kPartials; i += 32) {
    amax = fmaxf(amax, static_cast<const float*>(k.workspace)[i + threadIdx.x % 32]);
  }
  if constexpr (K::kPartials > 0) amax = group_max<32, K::kThreads>(amax);
  if constexpr (K::kTakesAmax) amax = max_abs(0, *k.amax().data);
  const Scaling scaling = scaling_for(k, amax);
  if (blockIdx.x == 0 && threadIdx.x == 0) store_tensor_scale(k, scaling.scale);
  return scaling;
}

// Raises the output `amax`, which quantize_reset cleared. For every thread of the block: atomics on one
// address queue up, so only one of them goes there.
template <class K>
KJ_FN void report_amax(const K& k, float amax) {
  amax = group_max<K::kThreads, K::kThreads>(amax);
  if (threadIdx.x == 0) atomicMax(reinterpret_cast<u32*>(k.amax().data), bits_of(amax));
}
