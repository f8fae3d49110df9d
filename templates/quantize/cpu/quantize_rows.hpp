#pragma once

#include "base/norm.hpp"
#include "quantize/cpu/quantize_blocks.hpp"

// Adds the residual and writes that back. Returns the normalized values, by row and column.
template <class K>
KJ_FN auto normalized(const K& k, const Region& row, i64 count) {
  using In = typename K::In;
  const auto x = inputs_of(k, row);
  const auto input = [=, &k](i64 c) {
    if constexpr (K::kHasResidual) return widen(*row.at(k.residual(), 0, c));
    return x(0, c);
  };

  double squares = 0;  // In one running sum, float32 would lose more than the GPU's tree does.
  for (i64 c = 0; c < count; ++c) {
    if constexpr (K::kHasResidual) *row.at(k.residual(), 0, c) = narrow<In>(input(c) + x(0, c));
    squares += input(c) * input(c);
  }
  const float inverse = inverse_rms(squares, k.x().shape[3], K::kEps);
  return [=, &k](i64, i64 c) {
    return widen(narrow<In>(input(c) * inverse * gain_of<K>(widen(*k.weight().at(c)))));
  };
}

// A region is a row. Its scale is the tensor's, its own, or one for each run of K::kRunLanes eights. Codes
// are stored from left to right, so in place they overwrite only what has been read.
template <class K>
void quantize_rows(const K& k, i64 index) {
  const Region row = locate_region(k, index);
  const i64 count = row.rows_in > 0 ? row.cols_in : 0;
  const auto value = [&] {
    if constexpr (K::kHasNorm) {
      return normalized(k, row, count);
    } else {
      return inputs_of(k, row);
    }
  }();

  if constexpr (sizeof(typename K::Out) > 1) {  // The recipe "none".
    for (i64 c = 0; row.rows_out > 0 && c < row.cols_out; ++c)
      *row.at(k.q(), 0, c) = narrow<typename K::Out>(c < count ? value(0, c) : 0);
  } else {
    const i64 run = K::kRunLanes == 0 ? greater<i64>(row.cols_out, 1) : K::kRunLanes * 8;
    const i64 runs = K::kRunLanes == 0 ? 1 : ceil_div(row.cols_out, run);
    for (Region block = row; block.across < runs; ++block.across, block.col += run) {
      block.cols_in = clamp<i64>(count - block.col, 0, run);
      block.cols_out = lesser(row.cols_out - block.col, run);
      quantize_block(k, block, runs, index == 0, [&](i64, i64 c) { return value(0, block.col + c); });
    }
  }
}
