#pragma once

#include "base/cuda/pack.cuh"
#include "quantize/quantize.hpp"

template <class K>
struct PrologueValues {
  float slot[K::kValues];
};

// One copy of a long prologue serves the whole kernel. Passed by value, its variables stay in registers.
template <class K>
__device__ __noinline__ float call_prologue(PrologueValues<K> variables) {
  return K::evaluate(variables.slot);
}

// Eight values to quantize: those of x, or the prologue's, rounded to x's type. Past `count` they are zeros.
template <class K>
struct Input {
  using In = typename K::In;
  Pack<In> x, up;

  KJ_FN void load(const K& k, const In* from, i64 count) {
    x = load_pack<K::kLoadWidth>(from, k.x().stride[3], count);
    if constexpr (K::kGated) up = load_pack<K::kLoadWidth>(from + k.up_offset(), k.x().stride[3], count);
  }

  // They begin at `row` and `col` of the region.
  KJ_FN Pack<In> values(const K& k, const Region& region, i64 row, i64 col, i64 count) const {
    return K::kHasPrologue ? evaluated(k, region, row, col, count) : x;
  }

  KJ_FN Pack<In> evaluated(const K& k, const Region& region, i64 row, i64 col, i64 count) const {
    PrologueValues<K> values[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      values[i].slot[0] = values[i].slot[1] = x[i], values[i].slot[2] = K::kGated ? up[i] : 0;
    k.for_each_input([&](int slot, auto input, auto width) {
      const bool alike = input.stride[3] == 0;
      const auto pack =
          load_pack<decltype(width)::kElements>(region.input_at<K::kGroupedAxis>(input, row, col),
                                                input.stride[3], alike ? lesser<i64>(count, 1) : count);
#pragma unroll
      for (int i = 0; i < kPack; ++i) values[i].slot[slot] = alike ? pack[0] : pack[i];
    });
    return make_pack<In>([&](int i) {
      const float value = K::kLongExpression ? call_prologue(values[i]) : K::evaluate(values[i].slot);
      return i / K::kLoadWidth * K::kLoadWidth < count ? value : 0;
    });
  }
};
