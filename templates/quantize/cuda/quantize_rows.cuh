#pragma once

#include "base/norm.hpp"
#include "quantize/cuda/quantize_blocks.cuh"

// Adds the residual, writes that back, and normalizes: all in the registers that hold one row.
template <class K>
KJ_FN void normalize(const K& k, BlockShare<K>& share) {
  using In = typename K::In;
  const Region& row = share.block;
  const i64 count = row.rows_in > 0 ? row.cols_in : 0;
  // Every load is in flight before the first is needed.
  Pack<typename K::Weight> weights[K::kHeld];
  Pack<In> residuals[K::kHeld];
  share.for_each_pack(0, [&](int h, i64, i64 col) {
    weights[h] = load_pack<K::kWeightWidth>(k.weight().at(col), k.weight().stride[0], count - col);
    if constexpr (K::kHasResidual) {
      residuals[h] =
          load_pack<K::kResidualWidth>(row.at(k.residual(), 0, col), k.residual().stride[3], count - col);
    }
  });

  float squares = 0;
  share.for_each_pack(0, [&](int h, i64, i64 col) {
    Pack<In>& x = share.held[h];
    if constexpr (K::kHasResidual) {
      x = make_pack<In>([&](int i) { return x[i] + residuals[h][i]; });
      store_pack<K::kResidualWidth>(row.at(k.residual(), 0, col), k.residual().stride[3], count - col, x);
    }
#pragma unroll
    for (int i = 0; i < kPack; ++i) squares = fused(x[i], x[i], squares);
  });

  const float inverse = inverse_rms(group_sum<K::kGroup, K::kThreads>(squares), k.x().shape[3], K::kEps);
  share.for_each_pack(0, [&](int h, i64, i64 col) {
    Pack<In>& x = share.held[h];
    // Padding stays +0, whatever the weight and the row hold.
    x = make_pack<In>([&](int i) {
      return col + i / K::kLoadWidth * K::kLoadWidth < count ? x[i] * inverse * gain_of<K>(weights[h][i]) : 0;
    });
  });
}

// Holds a whole row in registers, for RMSNorm or to quantize in place. Its scale is the tensor's, its own, or
// one for each run of K::kRunLanes packs, which neighbouring lanes hold.
template <class K>
KJ_FN void quantize_rows(const K& k) {
  begin_after_predecessor(k);
  Scaling scaling{};
  if constexpr (K::kPerTensor) scaling = tensor_scaling(k);
  [[maybe_unused]] float amax = 0;

#pragma unroll 1
  for (i64 item = blockIdx.x; item * (K::kThreads / K::kGroup) < k.regions(); item += gridDim.x) {
    BlockShare<K> share(k, item);
    const Region& row = share.block;
    share.load(0);
    if constexpr (K::kHasNorm) normalize(k, share);
    if constexpr (K::kInPlace) __syncthreads();   // A thread's codes overwrite what another one loads.
    if constexpr (sizeof(typename K::Out) > 1) {  // The recipe "none".
      share.store(0, [](auto value) { return make_pack<typename K::Out>(value); });
    } else if constexpr (K::kRunLanes == 0) {
      if constexpr (K::kReportsAmax) amax = fmaxf(amax, share.held_amax());
      if constexpr (!K::kPerTensor) scaling = share.store_scaling(share.held_amax());
      share.store(0, Caster<K>(scaling.factor));
    } else {
      share.for_each_pack(0, [&](int h, i64, i64 col) {
        const Scaling run = scaling_for(k, group_max<K::kRunLanes, K::kThreads>(pack_amax(share.held[h])));
        constexpr int kRun = K::kRunLanes * kPack;
        if (threadIdx.x % K::kRunLanes == 0 && col < row.cols_out) {
          store_scale(k.scale(), row.batch, row.down, col / kRun, k.regions_down(),
                      ceil_div(k.padded_cols(), kRun), run.scale);
        }
        share.store(h, 0, col, Caster<K>(run.factor));
      });
    }
  }
  if constexpr (K::kReportsAmax) report_amax(k, amax);
}
