#pragma once

#include "moe/cpu/moe_sort.hpp"
#include "quantize/cpu/quantize_amax.hpp"

template <class K>
KJ_FN void quantize_token(const K& k, i64 token) {
  const auto x = k.x();
  const i64 run = K::kRun != 0 ? K::kRun : x.shape[1];
  for (i64 first = 0; first < x.shape[1]; first += run) {
    const i64 end = lesser(first + run, x.shape[1]);
    float amax = 0;
    for (i64 c = first; c < end; ++c) amax = max_abs(amax, widen(*x.at(token, c)));
    if constexpr (K::kTakesAmax) amax = *k.amax().data;
    const Scaling scaling = scaling_for(k, amax);
    if constexpr (K::kPerTensor) {
      if (token == 0) store_tensor_scale(k, scaling.scale);
    }
    if constexpr (!K::kPerTensor) *k.scale().at(token, first / run) = scaling.scale;
    for (i64 c = first; c < end; ++c) *k.q().at(token, c) = cast_with<K>(scaling, widen(*x.at(token, c)));
  }
}

// Quantizes or copies a token. The first also sorts the choices.
template <class K>
void moe_dispatch(const K& k, i64 token) {
  if (token == 0) sort_choices(k);
  if constexpr (K::kQuantizes) {
    quantize_token(k, token);
  } else {
    for (i64 c = 0; c < k.x().shape[1]; ++c) *k.q().at(token, c) = *k.x().at(token, c);
  }
}
