#pragma once

#include "gemm/cuda/gemm_epilogue.cuh"
#include "gemm/gemm_cast.hpp"
#include "quantize/cuda/quantize_cast.cuh"

// Stores a tile as FP8. The tile is never swapped, so four neighbouring lanes hold all of a row.

// Each of the four has two codes from each of four eights of columns, and gets one whole eight.
template <class T>
KJ_FN Pack<T> gather_eight(const Pack<T>& pairs) {
  const bool upper = threadIdx.x & 2, odd = threadIdx.x & 1;
  const u32 kept = upper ? pairs.word[1] : pairs.word[0];
  const u32 traded = __shfl_xor_sync(kAllLanes, upper ? pairs.word[0] : pairs.word[1], 2);
  const u32 low = upper ? traded : kept, high = upper ? kept : traded;
  const u32 own = __byte_perm(low, high, odd ? 0x7632 : 0x5410);
  const u32 other = __shfl_xor_sync(kAllLanes, __byte_perm(low, high, odd ? 0x5410 : 0x7632), 1);
  const u32 of_even_lanes = odd ? other : own, of_odd_lanes = odd ? own : other;
  return {__byte_perm(of_even_lanes, of_odd_lanes, 0x5410), __byte_perm(of_even_lanes, of_odd_lanes, 0x7632)};
}

// One of a thread's two rows of a slab, in kPacks times 32 columns from `first`. Gives the thread's share of
// their largest magnitude.
template <int kPacks, class K>
KJ_FN float store_run(const K& k, const Tile& tile, const Sums<K>& sums, int slab, int half, int first) {
  const auto out = k.out();
  const int row = tile.m + sums.left(slab, 2 * half);
  const int columns = row < tile.m_end ? tile.n_end - tile.n - first : 0;
  const bool ragged = out.shape[2] % (32 * kPacks) != 0;

  Pack<typename K::In> values[kPacks], largest{};
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    values[p] = make_pack<typename K::In>([&](int j) {
      const int i = first / 2 + p * 16 + j / 2 * 4 + half * 2 + j % 2;
      const float value = result(k, tile, sums, slab, i);
      return ragged && sums.right(i) - first >= columns ? 0 : value;
    });
    keep_larger(largest, values[p]);
  }
  const float amax = columns > 0 ? pack_amax(largest) : 0;
  const Scaling scaling = scaling_for(k, K::kPerTensor ? 0 : group_max<4, K::kThreads>(amax));
  if (columns > 0 && threadIdx.x % 4 == 0) store_run_scale(k, tile.batch, row, tile.n + first, scaling.scale);

  const Caster<K> cast(scaling.factor);
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    const int column = p * 32 + threadIdx.x % 4 * 8;
    store_pack<lesser(K::kOutWidth, kPack)>(out.at(tile.batch, row, tile.n + first + column), out.stride[2],
                                            columns - column,
                                            gather_eight(cast([&](int j) { return values[p][j]; })));
  }
  return amax;
}

template <class K>
KJ_FN void store_quantized(const K& k, const Tile& tile, const Sums<K>& sums) {
  constexpr int kRun = K::kPerTensor ? 32 : kScaledColumns;
  static_assert(!K::kSwap && kTileColumns<K> % kRun == 0);
  [[maybe_unused]] float amax = 0;
#pragma unroll
  for (int row = 0; row < 2 * K::kSlabs; ++row) {
#pragma unroll
    for (int first = 0; first < kTileColumns<K>; first += kRun)
      amax = fmaxf(amax, store_run<kRun / 32>(k, tile, sums, row / 2, row % 2, first));
  }
  if constexpr (K::kReportsAmax) {
    amax = group_max<32, K::kThreads>(amax);
    if (threadIdx.x % 32 == 0) atomicMax(reinterpret_cast<u32*>(k.amax().data), bits_of(amax));
  }
}
