#pragma once

#include "base/cuda/pack.cuh"
#include "base/layers.hpp"

// Eight values to quantize: those of x, or SwiGLU of its halves rounded to x's type.
template <class K>
struct Input {
  using In = typename K::In;
  Pack<In> x, up;

  KJ_FN void load(const K& k, const In* from, i64 count) {
    x = load_pack<K::kLoadWidth>(from, k.x().stride[3], count);
    if constexpr (K::kSwiglu) up = load_pack<K::kLoadWidth>(from + k.up_offset(), k.x().stride[3], count);
  }

  KJ_FN Pack<In> values() const {
    if constexpr (K::kSwiglu) return make_pack<In>([&](int i) { return swiglu(x[i], up[i]); });
    return x;
  }
};
