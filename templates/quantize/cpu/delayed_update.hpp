#pragma once

#include "quantize/delayed_update.hpp"

template <class K>
void delayed_update(const K& k, i64 tensor) {
  const auto history = k.history();
  const float newest = *k.amax().at(tensor);
  float largest = 0;
  for (i64 age = history.shape[1] - 1; age >= 0; --age) {
    const float entry = age == 0 ? newest : *history.at(tensor, age - 1);
    *history.at(tensor, age) = entry;
    largest = max_abs(largest, entry);
  }
  update_multiplier(k, tensor, newest, largest);
}
