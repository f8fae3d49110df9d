#pragma once

#include "base/formats.hpp"

template <class K>
void clear_rows(const K& k, i64 item) {
  const auto x = k.x();
  for (i64 row = clamp<i64>(*k.row_counts().data, 0, x.shape[0]) + item; row < x.shape[0]; row += K::kItems) {
    for (i64 col = 0; col < x.shape[1]; ++col) *x.at(row, col) = {};
  }
}
