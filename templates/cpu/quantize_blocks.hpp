#pragma once

#include "cpu/quantize_amax.hpp"

template <class K>
void quantize_blocks(const K& k, i64 index) {
  const Region block = locate_region(k, index);
  Scaling scaling{};
  if constexpr (K::kPerTensor) {
    float amax = 0;
    for (int i = 0; i < K::kPartials; ++i) amax = max_abs(amax, static_cast<const float*>(k.workspace)[i]);
    if constexpr (K::kTakesAmax) amax = max_abs(0, *k.amax().data);
    if constexpr (K::kReportsAmax) report_amax(k, region_amax(k, block));
    scaling = scaling_for(k, amax);
    if (index == 0) store_tensor_scale(k, scaling.scale);
  } else {
    scaling = scaling_for(k, region_amax(k, block));
    store_scale(k.scale(), block.batch, block.down, block.across, k.regions_down(), k.regions_across(),
                scaling.scale);
  }

  const auto cast = [&](float x) {
    return narrow<typename K::Out>(K::kRule == Rule::divisor ? x / scaling.factor : x * scaling.factor);
  };
  for (i64 r = 0; r < block.rows_out; ++r) {
    const auto* x = k.x().at(block.batch.outer, block.batch.inner, block.row + r, block.col);
    auto* q = k.q().at(block.batch.outer, block.batch.inner, block.row + r, block.col);
    const i64 held = r < block.rows_in ? block.cols_in : 0;
    for (i64 c = 0; c < held; ++c) q[c * k.q().stride[3]] = cast(widen(x[c * k.x().stride[3]]));
    for (i64 c = held; c < block.cols_out; ++c) q[c * k.q().stride[3]] = cast(0);
  }
}
