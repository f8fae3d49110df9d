#pragma once

#include "base/cuda/grid.cuh"
#include "moe/route.hpp"

// A warp routes a token. Lane l holds the experts l, l + 32, and so on.

// kCount values over a warp, from which the best are taken in turn.
template <int kCount>
struct Ranking {
  static constexpr int kHeld = (kCount + 31) / 32;
  u32 keys[kHeld];  // They order as the values do. 0 is below all of those, and stands for none.

  KJ_FN static int index(int i) { return i * 32 + threadIdx.x % 32; }

  KJ_FN void set(int i, float value, bool open) {
    const u32 bits = bits_of(value);
    keys[i] = !open || index(i) >= kCount ? 0 : bits >> 31 ? ~bits : bits | 0x80000000;
  }

  // Gives its index. Ties go to the lower one.
  KJ_FN int take_best() {
    u32 best = keys[0], at = index(0);
#pragma unroll
    for (int i = 1; i < kHeld; ++i) {
      if (keys[i] > best) best = keys[i], at = index(i);
    }
    at = __reduce_min_sync(kAllLanes, best == __reduce_max_sync(kAllLanes, best) ? at : ~0U);
#pragma unroll
    for (int i = 0; i < kHeld; ++i) keys[i] = index(i) == at ? 0 : keys[i];
    return at;
  }
};

// How many lanes look through one group together: a power of two that divides its size.
template <class K>
KJ_FN constexpr int lanes_in_group(int lanes = 1) {
  const bool more = 2 * lanes * K::kGroups <= 32 && K::kExperts / K::kGroups % (2 * lanes) == 0;
  return more ? lanes_in_group<K>(2 * lanes) : lanes;
}

// Bit i says whether this lane's i-th expert is in one of the best groups.
template <class K>
KJ_FN u32 experts_in_best_groups(const float* ranked) {
  using Experts = Ranking<K::kExperts>;
  constexpr int kSize = K::kExperts / K::kGroups, kLanes = lanes_in_group<K>(), kShare = kSize / kLanes;
  Ranking<K::kGroups * kLanes> shares;  // A group's first one stands for it.
#pragma unroll
  for (int i = 0; i < shares.kHeld; ++i) {
    const float* own = ranked + lesser(shares.index(i), K::kGroups * kLanes - 1) * kShare;
    BestTwo two;
#pragma unroll 8
    for (int j = 0; j < kShare; ++j) two.add(own[j]);
#pragma unroll
    for (int mask = 1; mask < kLanes; mask *= 2) {
      const float best = __shfl_xor_sync(kAllLanes, two.best, mask);
      const float second = __shfl_xor_sync(kAllLanes, two.second, mask);
      two.add(best), two.add(second);
    }
    shares.set(i, two.rank<K>(), shares.index(i) % kLanes == 0);
  }
  u32 open = 0;
#pragma unroll 4
  for (int taken = 0; taken < K::kTopGroups; ++taken) {
    const u32 group = u32(shares.take_best()) / kLanes;
    if constexpr (kSize == 32) {
      open |= 1 << group;
    } else {
#pragma unroll
      for (int i = 0; i < Experts::kHeld; ++i) open |= u32(u32(Experts::index(i)) / kSize == group) << i;
    }
  }
  return open;
}

template <class K>
KJ_FN void route_token(const K& k, i64 token, float* all_scores, float* all_ranked) {
  Ranking<K::kExperts> experts;
  float scores[experts.kHeld], ranked[experts.kHeld], largest = float_of(kMinusInfinityBits), sum = 0;
#pragma unroll
  for (int i = 0; i < experts.kHeld; ++i) {
    const int expert = lesser(experts.index(i), K::kExperts - 1);
    scores[i] = widen(*k.logits().at(token, expert));
    ranked[i] = bias_of(k, expert);
    largest = fmaxf(largest, scores[i]);
  }
  if (K::kSoftmax) {
#pragma unroll
    for (int mask = 16; mask > 0; mask /= 2)
      largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, mask));
  }
#pragma unroll
  for (int i = 0; i < experts.kHeld; ++i)
    sum += scores[i] = experts.index(i) < K::kExperts ? raw_score<K>(scores[i], largest) : 0;
  if (K::kSoftmax) sum = group_sum<32, K::kThreads>(sum);

  __syncwarp();  // The last token's have been read.
#pragma unroll
  for (int i = 0; i < experts.kHeld; ++i) {
    const float score = all_scores[experts.index(i)] = K::kSoftmax ? scores[i] / sum : scores[i];
    all_ranked[experts.index(i)] = ranked[i] = rankable(score + ranked[i]);
  }
  __syncwarp();
  const u32 open = K::kGroups > 1 ? experts_in_best_groups<K>(all_ranked) : ~0U;
#pragma unroll
  for (int i = 0; i < experts.kHeld; ++i) experts.set(i, ranked[i], open >> i & 1);

  const int lane = threadIdx.x % 32;
  int own = 0;
  float total = 0;
#pragma unroll 8
  for (int choice = 0; choice < K::kTopK; ++choice) {
    const int expert = experts.take_best();
    total += all_scores[expert];
    if (lane == choice) own = expert;
  }
  if (lane < K::kTopK) store_choice(k, token, lane, own, all_scores[own], total);
}

template <class K>
KJ_FN void route(const K& k) {
  constexpr int kWarps = K::kThreads / 32, kPlaces = 32 * Ranking<K::kExperts>::kHeld;
  __shared__ float scores[kWarps][kPlaces], ranked[kWarps][kPlaces];
  begin_after_predecessor(k);
  const int warp = threadIdx.x / 32;
  for (i64 token = i64(blockIdx.x) * kWarps + warp; token < k.logits().shape[0];
       token += i64(gridDim.x) * kWarps)
    route_token(k, token, scores[warp], ranked[warp]);
}
