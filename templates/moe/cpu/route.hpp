#pragma once

#include "moe/route.hpp"

// Closes the best of the open values, with ties to the lower index, and gives its index.
KJ_FN int take_best(const float* values, bool* closed, int count) {
  int best = -1;
  for (int i = 0; i < count; ++i) {
    if (!closed[i] && (best < 0 || values[i] > values[best])) best = i;
  }
  closed[best] = true;
  return best;
}

template <class K>
void route(const K& k, i64 token) {
  constexpr int kSize = K::kExperts / K::kGroups;
  float scores[K::kExperts], ranked[K::kExperts], largest = float_of(kMinusInfinityBits), sum = 0;
  for (int e = 0; e < K::kExperts; ++e)
    largest = greater(largest, scores[e] = widen(*k.logits().at(token, e)));
  for (float& score : scores) sum += score = raw_score<K>(score, largest);
  for (int e = 0; e < K::kExperts; ++e) {
    if (K::kSoftmax) scores[e] /= sum;
    ranked[e] = rankable(scores[e] + bias_of(k, e));
  }

  float groups[K::kGroups];
  bool stays[K::kGroups] = {}, closed[K::kExperts];
  for (int g = 0; g < K::kGroups; ++g) {
    BestTwo two;
    for (int i = 0; i < kSize; ++i) two.add(ranked[g * kSize + i]);
    groups[g] = two.rank<K>();
  }
  for (int i = 0; i < K::kTopGroups; ++i) take_best(groups, stays, K::kGroups);
  for (int e = 0; e < K::kExperts; ++e) closed[e] = !stays[e / kSize];

  int chosen[K::kTopK];
  float total = 0;
  for (int& expert : chosen) total += scores[expert = take_best(ranked, closed, K::kExperts)];
  for (int j = 0; j < K::kTopK; ++j) store_choice(k, token, j, chosen[j], scores[chosen[j]], total);
}
