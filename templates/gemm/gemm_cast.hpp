#pragma once

#include "gemm/gemm.hpp"
#include "quantize/quantize.hpp"

// With K::kQuantizes the result is rounded to K::In and leaves as FP8, with the bits that quantize gives it.
// Each run of kScaledColumns in a row has a scale, unless the tensor has one.
constexpr int kScaledColumns = 128;

// Stores the scale of the run that begins at `column`.
template <class K>
KJ_FN void store_run_scale(const K& k, u32 batch, int row, int column, float scale) {
  if constexpr (!K::kPerTensor) {
    store_scale(k.out_scale(), {0, batch}, row, column / kScaledColumns, k.out().shape[1],
                ceil_div(k.out().shape[2], kScaledColumns), scale);
  }
}
