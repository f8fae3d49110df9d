#pragma once

#include "base/base.hpp"

// Clears the output `amax` for the next launch to raise, so that the caller need not.
template <class K>
void quantize_reset(const K& k, i64 /*item*/) {
  *k.amax().data = 0;
}
