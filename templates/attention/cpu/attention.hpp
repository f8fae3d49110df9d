#pragma once

#include "attention/attention.hpp"

// One item is a row's head. Its sums are doubles, since one float32 sum over a long context would drift.
template <class K>
void attention(const K& k, i64 item) {
  const QueryHead<K> query(k, item);
  float q[K::kChannels];
  for (int c = 0; c < K::kChannels; ++c) q[c] = widen(*k.q().at(query.row, query.head, c));

  float largest = sink_logit(k, query.head);
  double total = softmax_weight(largest, largest), sums[K::kValueChannels] = {};
  for (int kv_pos = query.reach.begin; kv_pos < query.reach.end; ++kv_pos) {
    const Slot slot = query.slot(k, kv_pos);
    if (!slot.live) continue;
    float product = 0;
    for (int c = 0; c < K::kChannels; ++c)
      product += q[c] * widen(*cache_at(k.keys(), slot, query.kv_head, c));
    const float logit = query.logit(k, slot, kv_pos, product), before = largest;
    largest = greater(largest, logit);
    const double fade = softmax_weight(before, largest), weight = softmax_weight(logit, largest);
    const double scaled = weight * cache_scale(k.values(), slot, query.kv_head);
    total = total * fade + weight;
    for (int c = 0; c < K::kValueChannels; ++c)
      sums[c] = sums[c] * fade + scaled * widen(*cache_at(k.values(), slot, query.kv_head, c));
  }

  for (int c = 0; c < K::kValueChannels; ++c)
    *k.out().at(query.row, query.head, c) = narrow<typename K::Query>(total == 0 ? 0 : sums[c] / total);
  if constexpr (K::kHasLse) *k.lse().at(query.row, query.head) = largest + fn::log(total);
}
