#pragma once

#include "base/formats.hpp"

// Up to K::kRun consecutive elements of one row. Views are [batch, batch, rows, columns].
template <class K>
struct DequantizeRun {
  const typename K::In* q;
  typename K::Out* out;
  const float* scales;  // Of this row's blocks.
  i64 col, count;

  KJ_FN DequantizeRun(const K& k, i64 index) {
    const auto in = k.q();
    col = peel(index, ceil_div(in.shape[3], K::kRun)) * K::kRun;
    const i64 row = in.shape[0] * in.shape[1] == 1 ? index : peel(index, in.shape[2]);
    const i64 inner = in.shape[1] == 1 ? 0 : peel(index, in.shape[1]);
    const i64 outer = in.shape[0] == 1 ? 0 : index;
    count = lesser<i64>(in.shape[3] - col, K::kRun);
    q = in.at(outer, inner, row, col);
    out = k.out().at(outer, inner, row, col);
    scales = k.scale().at(outer, inner, u64(row) / K::kBlockRows);
  }

  KJ_FN float scale(const K& k, i64 i) const {
    return scales[u64(col + i) / K::kBlockCols * k.scale().stride[3]];
  }
};
