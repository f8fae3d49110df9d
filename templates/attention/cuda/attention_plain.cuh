#pragma once

#include "attention/attention.hpp"
#include "base/cuda/grid.cuh"
#include "base/cuda/pack.cuh"

// Attention for any layout and size, without tensor cores. A block takes a row's head. Its threads form teams
// of K::kLanes, which share out a head's packs of channels. The teams take the keys in turn, each with a
// softmax of its own, and those are merged in a fixed order.

template <class K>
struct PlainSoftmax {
  static constexpr int kTeams = K::kThreads / K::kLanes, kSpan = K::kLanes * kPack;
  static constexpr int kKeyPacks = ceil_div(K::kChannels, kSpan),
                       kValuePacks = ceil_div(K::kValueChannels, kSpan);

  float largest = minus_infinity(), total = 0, sums[kValuePacks][kPack] = {};

  KJ_FN static int team() { return threadIdx.x / K::kLanes; }
  KJ_FN static int channel(int pack) { return pack * kSpan + threadIdx.x % K::kLanes * kPack; }

  // Zeros for a hidden key, and past the head's end.
  template <class P>
  KJ_FN static auto load(const P& part, Slot slot, int kv_head, int pack) {
    return load_pack<P::kWidth>(cache_at(part, slot, kv_head, channel(pack)), channel_stride(part),
                                slot.live ? P::kChannels - channel(pack) : 0);
  }

  KJ_FN void add_keys(const K& k, const QueryHead<K>& query) {
    Pack<typename K::Query> q[kKeyPacks];
#pragma unroll
    for (int p = 0; p < kKeyPacks; ++p) {
      q[p] = load_pack<K::kQueryWidth>(k.q().at(query.row, query.head, channel(p)), k.q().stride[2],
                                       K::kChannels - channel(p));
    }
#pragma unroll 1
    for (int first = query.reach.begin; first < query.reach.end; first += kTeams) {
      const int kv_pos = first + team();
      const Slot slot = query.slot(k, kv_pos);
      Pack<typename K::Values::Code> values[kValuePacks];
#pragma unroll
      for (int p = 0; p < kValuePacks; ++p) values[p] = load(k.values(), slot, query.kv_head, p);
      float product = 0;
#pragma unroll
      for (int p = 0; p < kKeyPacks; ++p) {
        const auto key = load(k.keys(), slot, query.kv_head, p);
#pragma unroll
        for (int i = 0; i < kPack; ++i) product = fused(q[p][i], key[i], product);
      }
      const float logit = query.logit(k, slot, kv_pos, group_sum<K::kLanes, K::kThreads>(product));
      const float before = largest;
      largest = greater(largest, logit);
      const float fade = softmax_weight(before, largest), weight = softmax_weight(logit, largest);
      const float scaled = weight * cache_scale(k.values(), slot, query.kv_head);
      total = fused(total, fade, weight);
#pragma unroll
      for (int p = 0; p < kValuePacks; ++p) {
#pragma unroll
        for (int i = 0; i < kPack; ++i) sums[p][i] = fused(scaled, values[p][i], sums[p][i] * fade);
      }
    }
  }

  KJ_FN void merge_and_store(const K& k, const QueryHead<K>& query) const {
    __shared__ float team_largest[kTeams], team_total[kTeams], team_sums[kTeams][kValuePacks * kSpan];
    if (channel(0) == 0) team_largest[team()] = largest, team_total[team()] = total;
    __syncthreads();
    const float sink = sink_logit(k, query.head);
    float overall = sink;
    for (const float other : team_largest) overall = greater(overall, other);
    float denominator = softmax_weight(sink, overall);
    for (int t = 0; t < kTeams; ++t) denominator += team_total[t] * softmax_weight(team_largest[t], overall);
    const float share = denominator == 0 ? 0 : softmax_weight(largest, overall) / denominator;
#pragma unroll
    for (int p = 0; p < kValuePacks; ++p) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) team_sums[team()][channel(p) + i] = sums[p][i] * share;
    }
    __syncthreads();  // The next item's first barrier keeps its sums from overwriting these.
    for (int c = threadIdx.x; c < K::kValueChannels; c += K::kThreads) {
      float sum = 0;
      for (int t = 0; t < kTeams; ++t) sum += team_sums[t][c];
      *k.out().at(query.row, query.head, c) = narrow<typename K::Query>(sum);
    }
    if constexpr (K::kHasLse) {
      if (threadIdx.x == 0) *k.lse().at(query.row, query.head) = overall + fn::log(denominator);
    }
  }
};

template <class K>
KJ_FN void attention_plain(const K& k) {
  begin_after_predecessor(k);
  for (i64 item = blockIdx.x; item < k.q().shape[0] * K::kHeads; item += gridDim.x) {
    const QueryHead<K> query(k, item);
    PlainSoftmax<K> softmax;
    softmax.add_keys(k, query);
    softmax.merge_and_store(k, query);
  }
}
