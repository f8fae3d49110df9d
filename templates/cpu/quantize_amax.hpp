#pragma once

#include "common/quantize.hpp"

template <class K>
KJ_FN float region_amax(const K& k, const Region& region) {
  float amax = 0;
  for (i64 r = 0; r < region.rows_in; ++r) {
    const auto* x = k.x().at(region.batch.outer, region.batch.inner, region.row + r, region.col);
    for (i64 c = 0; c < region.cols_in; ++c) amax = max_abs(amax, widen(x[c * k.x().stride[3]]));
  }
  return amax;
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
    amax = greater(amax, region_amax(k, locate_region(k, index)));
  }
  if constexpr (K::kReportsAmax) {
    report_amax(k, amax);
  } else {
    static_cast<float*>(k.workspace)[partial] = amax;
  }
}
