#pragma once

#include "base/formats.hpp"

// Addressing of one cache, K or V, for every layout and target. A part P has the members that
// KvCache::describe (compiler/ops/kv/cache.cpp) gives it.

enum class Order {
  plain,       // [blocks, B, heads, D]. An unpaged cache has B = 1.
  shuffled_k,  // [blocks, heads, D/x, B, x]
  shuffled_v,  // [blocks, heads, B/x, D, x]
};

enum class Scales { none, given, computed };

constexpr float kAmaxFloor = 1e-8f;

struct Slot {
  i64 block;
  int token;
  bool live;  // False for padding: then nothing may be accessed through it.
};

template <class P>
KJ_FN Slot locate_slot(const P& part, i64 slot) {
  const bool inside = u64(slot) < u64(part.cache().shape[0] * P::kBlockSize);  // A negative slot is huge.
  return {i64(u64(slot) / P::kBlockSize), int(u64(slot) % P::kBlockSize), inside && slot != P::kPaddingSlot};
}

template <class P>
KJ_FN auto* cache_at(const P& part, Slot slot, int head, u32 channel) {
  constexpr u32 kX = 16 / sizeof(typename P::Code);
  if constexpr (P::kOrder == Order::plain) {
    return part.cache().at(slot.block, slot.token, head, channel);
  } else if constexpr (P::kOrder == Order::shuffled_k) {
    return part.cache().at(slot.block, head, channel / kX, slot.token, channel % kX);
  } else {
    return part.cache().at(slot.block, head, slot.token / kX, channel, slot.token % kX);
  }
}

// From one channel to the next, within an aligned run of eight.
template <class P>
KJ_FN i64 channel_stride(const P& part) {
  return part.cache().stride[P::kOrder == Order::shuffled_k ? 4 : 3];
}

// Scales are seen as [blocks, B, heads], with a stride of 0 wherever one is shared.
template <class P>
KJ_FN auto* scale_at(const P& part, Slot slot, int head) {
  return part.scale().at(slot.block, slot.token, head);
}

template <class Code>
KJ_FN float scale_for(float amax) {
  return greater(amax, kAmaxFloor) / kLargest<Code>;
}
