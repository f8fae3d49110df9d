#pragma once

#include "quantize/cpu/quantize_amax.hpp"

// One of `blocks_across` blocks side by side, which holds value(row, column).
template <class K, class Values>
KJ_FN void quantize_block(const K& k, const Region& block, i64 blocks_across, bool is_first, Values value) {
  Scaling scaling{};
  if constexpr (K::kPerTensor) {
    float amax = 0;
    for (int i = 0; i < K::kPartials; ++i) amax = max_abs(amax, static_cast<const float*>(k.workspace)[i]);
    if constexpr (K::kTakesAmax) amax = max_abs(0, *k.amax().data);
    if constexpr (K::kReportsAmax) report_amax(k, region_amax(block, value));
    scaling = scaling_for(k, amax);
    if (is_first) store_tensor_scale(k, scaling.scale);
  } else if (block.rows_out > 0) {
    scaling = scaling_for(k, region_amax(block, value));
    store_scale(k.scale(), block.batch, block.down, block.across, k.regions_down(), blocks_across,
                scaling.scale);
  }

  for (i64 r = 0; r < block.rows_out; ++r) {
    const i64 held = r < block.rows_in ? block.cols_in : 0;
    for (i64 c = 0; c < held; ++c) *block.at(k.q(), r, c) = cast_with<K>(scaling, value(r, c));
    for (i64 c = held; c < block.cols_out; ++c) *block.at(k.q(), r, c) = cast_with<K>(scaling, 0);
  }
}

template <class K>
void quantize_blocks(const K& k, i64 index) {
  const Region block = locate_region(k, index);
  quantize_block(k, block, k.regions_across(), index == 0, inputs_of(k, block));
}
