#pragma once

#include "base/formats.hpp"

template <class K>
void moe_combine(const K& k, i64 token) {
  for (i64 c = 0; c < k.out().shape[1]; ++c) {
    float sum = 0;
    for (int j = 0; j < K::kTopK; ++j) {
      const int place = *k.places().at(token, j);
      if (place >= 0) sum = fused(widen(*k.weights().at(token, j)), widen(*k.y().at(place, c)), sum);
    }
    *k.out().at(token, c) = narrow<typename K::Out>(sum);
  }
}
