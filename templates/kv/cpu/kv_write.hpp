#pragma once

#include "kv/kv_cache.hpp"
#include "kv/kv_transform.hpp"

template <class P>
void normalize(const P& part, float* x) {
  float sum = 0;
  for (int c = P::kNormBegin; c < P::kNormEnd; ++c) sum = fused(x[c], x[c], sum);
  const float factor = inverse_rms<P>(sum);
  for (int c = P::kNormBegin; c < P::kNormEnd; ++c)
    x[c] = x[c] * factor * gain_of<P>(widen(*part.weight().at(c - P::kNormBegin)));
}

template <class P>
void apply_rope(const P& part, i64 token, float* x) {
  for (int j = 0; j < P::kPairs; ++j) {
    const i64 position = *part.positions().at(axis_of<P>(j), token);
    if (!in_table(part, position)) continue;
    float* first = x + P::kRopeBegin + (P::kNeox ? j : 2 * j);
    rotate(first[0], first[P::kNeox ? P::kPairs : 1], widen(*part.cos_sin().at(position, j)),
           widen(*part.cos_sin().at(position, P::kPairs + j)));
  }
}

// What scales a head before its cast.
template <class P>
float cast_factor(const P& part, Slot slot, int head, const typename P::In* values) {
  if constexpr (P::kScales == Scales::computed) {
    float amax = 0;
    for (int c = 0; c < P::kChannels; ++c) amax = max_abs(amax, widen(values[c]));
    *scale_at(part, slot, head) = scale_for<typename P::Code>(amax);
  }
  if constexpr (P::kScales != Scales::none) return factor_for<P>(*scale_at(part, slot, head));
  return 1;
}

template <class P>
void write_part(const P& part, i64 token) {
  Slot slot{.live = true};
  if constexpr (P::kCached) slot = locate_slot(part, *part.slots().at(token));
  if (!slot.live) return;

  for (int head = 0; head < P::kHeads; ++head) {
    typename P::In values[P::kChannels];
    for (int c = 0; c < P::kChannels; ++c) values[c] = *part.in().at(token, head, c);
    if constexpr (P::kNorm || P::kRope) {
      float x[P::kChannels];
      for (int c = 0; c < P::kChannels; ++c) x[c] = widen(values[c]);
      if constexpr (P::kNorm) normalize(part, x);
      if constexpr (P::kRope) apply_rope(part, token, x);
      for (int c = 0; c < P::kChannels; ++c) values[c] = narrow<typename P::In>(x[c]);
    }
    const float factor = cast_factor(part, slot, head, values);
    for (int c = 0; c < P::kChannels; ++c) {
      typename P::Code code;
      if constexpr (kSame<typename P::In, typename P::Code>) {
        code = values[c];
      } else {
        code = narrow<typename P::Code>(scaled<P>(widen(values[c]), factor));
      }
      if constexpr (P::kCached) *cache_at(part, slot, head, c) = code;
      if constexpr (P::kHasOut) *part.out().at(token, head, c) = code;
    }
  }
}

template <class K>
void kv_write(const K& k, i64 token) {
  if constexpr (K::kHasQueries) write_part(k.queries(), token);
  write_part(k.keys(), token);
  if constexpr (K::kHasValues) write_part(k.values(), token);
}
