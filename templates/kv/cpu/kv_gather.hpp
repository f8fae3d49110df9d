#pragma once

#include "kv/kv_gather.hpp"

template <class K, class P>
void gather_part(const K& k, const P& part, i64 index) {
  const GatheredRow<P> row(k, part, index);
  for (int head = 0; head < P::kHeads; ++head) {
    const float scale = row.scale(part, head);
    for (int c = 0; c < P::kChannels; ++c) {
      const float value = row.slot.live ? widen(*cache_at(part, row.slot, head, c)) * scale : 0;
      *part.out().at(row.sequence, row.token, head, c) = narrow<typename P::Out>(value);
    }
  }
}

template <class K>
void kv_gather(const K& k, i64 row) {
  gather_part(k, k.keys(), row);
  if constexpr (K::kHasValues) gather_part(k, k.values(), row);
}
