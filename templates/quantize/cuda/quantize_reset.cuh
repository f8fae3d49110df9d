#pragma once

#include "base/cuda/grid.cuh"
#include "base/scale_rule.hpp"

// Clears the output `amax` for the next launch to raise, so that the caller need not.
template <class K>
KJ_FN void quantize_reset(const K& k) {
  begin_after_predecessor(k);
  *k.amax().data = 0;
  if constexpr (K::kStoresScale) *k.tensor_scale().data = scaling_for(k, 0).scale;
}
