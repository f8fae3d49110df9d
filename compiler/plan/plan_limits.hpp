#pragma once

#include <cstddef>

namespace jit {

// The launch path encodes a launch's tensor maps on the stack. `emit` refuses a plan that would not fit.
inline constexpr size_t kMaxTensorMaps = 12;
inline constexpr int kMaxMapRank = 5;

// The table of templates/base/cuda/counter.cuh, which each CUDA context has.
inline constexpr int kCounterPairs = 1 << 15;
inline constexpr size_t kCounterPairBytes = 32;

}  // namespace jit
