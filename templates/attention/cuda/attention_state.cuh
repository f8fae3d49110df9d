#pragma once

#include "attention/cuda/attention_queries.cuh"

// A row's softmax over some of its keys, with kCount of its channels. The weights in `total` and `sums` are
// 2^(logit - reference).
template <int kCount>
struct SoftmaxState {
  float reference = -kLargest<f32>, total = 0, sums[kCount] = {};

  template <int kOthers>
  KJ_FN void merge(const SoftmaxState (&others)[kOthers]) {
    float largest = reference;
#pragma unroll
    for (const auto& other : others) largest = fmaxf(largest, other.reference);
    move_to(largest);
#pragma unroll
    for (const auto& other : others) {
      const float weight = fn::exp2(other.reference - largest);
      total = fused(other.total, weight, total);
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i] = fused(other.sums[i], weight, sums[i]);
    }
  }

  KJ_FN void move_to(float higher) {
    const float fade = fn::exp2(reference - higher);
    reference = higher, total *= fade;
#pragma unroll
    for (float& sum : sums) sum *= fade;
  }

  // Once it has all the keys. It adds the sink, and leaves the output in `sums`.
  template <class K>
  KJ_FN void finish(const K& k, QueryRow<K> row, bool stores_lse) {
    if constexpr (K::kHasSinks) merge<1>({{sink_logit(k, row.head) * fn::kLog2E, 1}});
    const float factor = total == 0 ? 0 : fn::reciprocal(total);
#pragma unroll
    for (float& sum : sums) sum *= factor;
    if constexpr (K::kHasLse) {
      if (stores_lse) *k.lse().at(row.token, row.head) = (reference + fn::log2(total)) * (1 / fn::kLog2E);
    }
  }
};

// From a row of Partial::states.
template <class K>
KJ_FN SoftmaxState<4> load_state(const float* row, int channel) {
  const float4 sums = *reinterpret_cast<const float4*>(row + channel);
  const float2 rest = *reinterpret_cast<const float2*>(row + K::kValueChannels);
  return {rest.x, rest.y, {sums.x, sums.y, sums.z, sums.w}};
}

template <class K>
KJ_FN void store_totals(float* row, float reference, float total) {
  *reinterpret_cast<float2*>(row + K::kValueChannels) = {reference, total};
}

template <class K>
KJ_FN void store_output(const K& k, QueryRow<K> row, int channel, SoftmaxState<4> state) {
  state.finish(k, row, channel == 0);
  store_pack<lesser(K::kOutWidth, 4), 4>(
      k.out().at(row.token, row.head, channel), k.out().stride[2], 4,
      make_pack<typename K::Query>([&](int i) { return state.sums[i % 4]; }));
}
