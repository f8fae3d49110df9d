#pragma once

#include "quantize/cuda/quantize_cast.cuh"
#include "quantize/cuda/quantize_input.cuh"

// One thread's share of a block. K::kGroup threads divide its packs among them in turn, so that their
// accesses coalesce, and each holds K::kHeld packs at a time: one round.
template <class K>
struct BlockShare {
  const K& k;
  Region block;
  Pack<typename K::In> held[K::kHeld];

  KJ_FN BlockShare(const K& k, i64 item)
      : k(k), block(locate_region(k, item * (K::kThreads / K::kGroup) + threadIdx.x / K::kGroup)) {}

  KJ_FN i64 packs_across() const { return ceil_div(k.region_cols(), kPack); }
  KJ_FN i64 rounds() const { return ceil_div(k.region_rows() * packs_across(), K::kGroup * K::kHeld); }

  // Calls visit(h, row, column), with the place of held[h] in the block.
  template <class Visit>
  KJ_FN void for_each_pack(i64 round, Visit visit) const {
#pragma unroll
    for (int h = 0; h < K::kHeld; ++h) {
      i64 index = (round * K::kHeld + h) * K::kGroup + threadIdx.x % K::kGroup;
      const bool one_row = k.region_rows() == 1;
      const i64 col = (one_row ? index : peel(index, packs_across())) * kPack;
      visit(h, one_row ? 0 : index, col);
    }
  }

  KJ_FN void load(i64 round) {
    const auto x = k.x();
    const auto* first = block.at(x, 0, 0) + block.x_offset;
    Input<K> inputs[K::kHeld];  // All loads are in flight before the first is needed.
    const auto count = [&](i64 row, i64 col) { return row < block.rows_in ? block.cols_in - col : 0; };
    for_each_pack(round, [&](int h, i64 row, i64 col) {
      inputs[h].load(k, first + row * x.stride[2] + col * x.stride[3], count(row, col));
    });
    for_each_pack(round, [&](int h, i64 row, i64 col) {
      held[h] = inputs[h].values(k, block, row, col, count(row, col));
    });
  }

  KJ_FN float held_amax() const {
    Pack<typename K::In> largest{};
#pragma unroll
    for (const auto& pack : held) keep_larger(largest, pack);
    return pack_amax(largest);
  }

  // Leaves the last round loaded.
  KJ_FN float amax() {
    float amax = 0;
#pragma unroll 1
    for (i64 round = 0; round < rounds(); ++round) {
      load(round);
      amax = fmaxf(amax, held_amax());
    }
    return amax;
  }

  // From each thread's share of the block's largest magnitude.
  KJ_FN Scaling store_scaling(float amax) const {
    const Scaling scaling = scaling_for(k, group_max<K::kGroup, K::kThreads>(amax));
    if (threadIdx.x % K::kGroup == 0 && block.rows_out > 0) {
      store_scale(k.scale(), block.batch, block.down, block.across, k.regions_down(), k.regions_across(),
                  scaling.scale);
    }
    return scaling;
  }

  // `cast` makes a pack of q from eight values, as a Caster does.
  template <class Cast>
  KJ_FN void store(int h, i64 row, i64 col, const Cast& cast) const {
    const auto q = k.q();
    store_pack<K::kStoreWidth>(block.at(q, 0, 0) + row * q.stride[2] + col * q.stride[3], q.stride[3],
                               row < block.rows_out ? block.cols_out - col : 0,
                               cast([&](int i) { return held[h][i]; }));
  }

  template <class Cast>
  KJ_FN void store(i64 round, const Cast& cast) const {
    for_each_pack(round, [&](int h, i64 row, i64 col) { store(h, row, col, cast); });
  }
};

// Any block, without transposing. A block of one round stays in registers and is read once. A longer one
// is read again from its end, which is the part that the caches still hold.
template <class K>
KJ_FN void quantize_blocks(const K& k) {
  begin_after_predecessor(k);
  Scaling scaling{};
  if constexpr (K::kPerTensor) scaling = tensor_scaling(k);
  [[maybe_unused]] float amax = 0;

#pragma unroll 1
  for (i64 item = blockIdx.x; item * (K::kThreads / K::kGroup) < k.regions(); item += gridDim.x) {
    BlockShare<K> share(k, item);
    if constexpr (K::kReportsAmax) {
      amax = fmaxf(amax, share.amax());
    } else if constexpr (K::kPerTensor) {
      share.load(0);
    } else {
      scaling = share.store_scaling(share.amax());
    }
    const Caster<K> cast(scaling.factor);
#pragma unroll 1
    for (i64 round = share.rounds() - 1; round >= 0; --round) {
      share.store(round, cast);
      if (round > 0) share.load(round - 1);
    }
  }
  if constexpr (K::kReportsAmax) report_amax(k, amax);
}
