#pragma once

#include "base/functions.hpp"

// The arithmetic of `route` that both targets share.

constexpr u32 kMinusInfinityBits = 0xff800000;

KJ_FN float exact_exp(float a) {
#ifdef __CUDACC__
  return expf(a);
#else
  return __builtin_expf(a);
#endif
}

// Before a softmax divides by the sum. `largest` is that of the token's logits.
template <class K>
KJ_FN float raw_score(float logit, float largest) {
  return K::kSoftmax ? exact_exp(logit - largest) : fn::divide(1, 1 + exact_exp(-logit));
}

// A NaN ranks last, so that ids stay distinct and in range. Adding 0 makes -0 tie with 0.
KJ_FN float rankable(float value) { return value == value ? value + 0.0f : float_of(kMinusInfinityBits); }

template <class K>
KJ_FN float bias_of(const K& k, int expert) {
  if constexpr (K::kHasBias) return widen(*k.bias().at(expert));
  return 0;
}

// Of the rankable values of a group's experts.
struct BestTwo {
  float best = float_of(kMinusInfinityBits), second = best;

  KJ_FN void add(float value) {
    second = fn::max(second, fn::min(best, value));
    best = fn::max(best, value);
  }
  template <class K>
  KJ_FN float rank() const {
    return K::kHasBias ? rankable(best + second) : best;
  }
};

// `total` is of the chosen scores.
template <class K>
KJ_FN void store_choice(const K& k, i64 token, int choice, int expert, float score, float total) {
  *k.ids().at(token, choice) = expert;
  *k.weights().at(token, choice) = (K::kRenormalize ? score / total : score) * K::kScale;
}
