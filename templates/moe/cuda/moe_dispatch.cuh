#pragma once

#include "moe/cuda/moe_sort.cuh"
#include "quantize/cuda/quantize_cast.cuh"

// The first few blocks sort the choices. Meanwhile each of the others quantizes a token, or copies it
// to a row that the first GEMM can gather.

template <class K>
KJ_FN void quantize_token(const K& k, int token, Scaling scaling) {
  const auto x = k.x();
  const auto column = [](int h) { return int(h * K::kThreads + threadIdx.x) * kPack; };
  Pack<typename K::In> values[K::kHeld], largest{};
#pragma unroll
  for (int h = 0; h < K::kHeld; ++h)
    values[h] = load_pack<K::kLoadWidth>(x.at(token, column(h)), x.stride[1], x.shape[1] - column(h));

  if constexpr (!K::kPerTensor && K::kRun == 0) {
#pragma unroll
    for (const auto& pack : values) keep_larger(largest, pack);
    scaling = scaling_for(k, group_max<K::kThreads, K::kThreads>(pack_amax(largest)));
  }
#pragma unroll
  for (int h = 0; h < K::kHeld; ++h) {
    if constexpr (K::kRun != 0)
      scaling = scaling_for(k, group_max<K::kRun / kPack, K::kThreads>(pack_amax(values[h])));
    const auto codes = Caster<K>(scaling.factor)([&](int i) { return values[h][i]; });
    if (column(h) >= x.shape[1]) continue;
    store_pack<kPack>(k.q().at(token, column(h)), 1, kPack, codes);  // The rows are padded.
    if constexpr (!K::kPerTensor) {
      const bool leads = K::kRun != 0 ? column(h) % greater(K::kRun, 1) == 0 : column(h) == 0;
      if (leads) *k.scale().at(token, column(h) / greater(K::kRun, 1)) = scaling.scale;
    }
  }
}

template <class K>
KJ_FN void copy_token(const K& k, int token) {
  const auto x = k.x();
  for (int column = threadIdx.x * kPack; column < x.shape[1]; column += K::kThreads * kPack) {
    const auto pack = load_pack<K::kLoadWidth>(x.at(token, column), x.stride[1], x.shape[1] - column);
    store_pack<kPack>(k.q().at(token, column), 1, kPack, pack);  // The rows are padded.
  }
}

template <class K>
KJ_FN void moe_dispatch(const K& k) {
  begin_after_predecessor(k);
  [[maybe_unused]] Scaling of_tensor{};
  if constexpr (K::kPerTensor) of_tensor = tensor_scaling(k);
  int item = blockIdx.x;
  for (; item < sorters(k); item += gridDim.x) sort_share(k, item);
  for (item -= sorters(k); item < k.x().shape[0]; item += gridDim.x) {
    if constexpr (K::kQuantizes) {
      quantize_token(k, item, of_tensor);
    } else {
      copy_token(k, item);
    }
  }
}
