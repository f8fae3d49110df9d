#pragma once

#include "base/formats.hpp"

// Sets a tensor's multiplier from its newest amax and the largest magnitude in its shifted history.
template <class K>
KJ_FN void update_multiplier(const K& k, i64 tensor, float newest, float largest) {
  const float a = max_abs(K::kMostRecent ? 0 : largest, newest);
  if (a == 0 || a > kLargest<f32>) return;
  constexpr float kTop = kLargest<typename K::Format> / (1 << K::kMargin);
  *k.multiplier().at(tensor) = lesser(kTop / a, kLargest<f32>);
}
