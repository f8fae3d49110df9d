#pragma once

#include "quantize/quantize.hpp"

// What is to be quantized, by row and column of the region.
template <class K>
KJ_FN auto inputs_of(const K& k, const Region& region) {
  return [x = k.x(), region, &k](i64 r, i64 c) {
    const auto* own = region.at(x, r, c) + region.x_offset;
    if (!K::kHasPrologue) return widen(*own);
    float values[K::kValues] = {widen(*own), widen(*own)};
    if constexpr (K::kGated) values[2] = widen(own[k.up_offset()]);
    k.for_each_input([&](int slot, auto input, auto) {
      values[slot] = widen(*region.input_at<K::kGroupedAxis>(input, r, c));
    });
    return widen(narrow<typename K::In>(K::evaluate(values)));
  };
}

template <class Values>
KJ_FN float region_amax(const Region& region, Values value) {
  float amax = 0;
  for (i64 r = 0; r < region.rows_in; ++r) {
    for (i64 c = 0; c < region.cols_in; ++c) amax = max_abs(amax, value(r, c));
  }
  return amax;
}

template <class K>
KJ_FN typename K::Out cast_with(Scaling scaling, float input) {
  const float x = value_to_cast<K>(input);
  return narrow<typename K::Out>(K::kRule == Rule::divisor ? x / scaling.factor : x * scaling.factor);
}

// Raises the output `amax`, which quantize_reset cleared. Magnitudes order as their bits do.
template <class K>
KJ_FN void report_amax(const K& k, float amax) {
  __atomic_fetch_max(reinterpret_cast<u32*>(k.amax().data), bits_of(amax), __ATOMIC_RELAXED);
}

// Reports the largest magnitude of every kPartials-th region, or leaves it in the workspace.
template <class K>
void quantize_amax(const K& k, i64 partial) {
  float amax = 0;
  for (i64 index = partial; index < k.regions(); index += K::kPartials) {
    const Region region = locate_region(k, index);
    amax = greater(amax, region_amax(region, inputs_of(k, region)));
  }
  if constexpr (K::kReportsAmax) {
    report_amax(k, amax);
  } else {
    static_cast<float*>(k.workspace)[partial] = amax;
  }
}
