#pragma once

#include "gemm/cuda/gemm_wgmma_maxima.cuh"
#include "gemm/gemm_cast.hpp"
#include "quantize/cuda/quantize_cast.cuh"

// Stores a tile as FP8.

// Each of four neighbouring lanes has two codes from each of four eights of columns, and gets one whole
// eight.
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

// What a thread holds of its i-th row of the output, within one run of columns from `first`. The values are
// rounded to K::In, and are zeros past the edge.
template <class K, bool kSwapped = K::kSwap>
struct HeldRun {
  static constexpr int kRows = 2 * K::kSlabs;
  static constexpr int kColumns = K::kPerTensor ? 32 : lesser(kTileColumns<K>, kScaledColumns);
  Pack<typename K::In> values[kColumns / 32];
  int row, first, columns;
  float amax;

  KJ_FN void take(const K& k, const Tile& tile, const Sums<K>& sums, int i, int first_column) {
    row = sums.left(i / 2, 2 * i), first = first_column;
    columns = tile.m + row < tile.m_end ? tile.n_end - tile.n - first : 0;
    const bool ragged = k.out().shape[2] % kColumns != 0;
    Pack<typename K::In> largest{};
#pragma unroll
    for (int p = 0; p < kColumns / 32; ++p) {
      values[p] = make_pack<typename K::In>([&](int j) {
        const int at = first / 2 + p * 16 + j / 2 * 4 + i % 2 * 2 + j % 2;
        const float value = result(k, tile, sums, i / 2, at);
        return ragged && sums.right(at) - first >= columns ? 0 : value;
      });
      keep_larger(largest, values[p]);
    }
    amax = columns > 0 ? pack_amax(largest) : 0;
  }

  KJ_FN void store(const K& k, const Tile& tile, Scaling scaling) const {
    if (columns > 0 && threadIdx.x % 4 == 0 && (!K::kSharesRuns || Cluster<K>::column() == 0))
      store_run_scale(k, tile.batch, tile.m + row, tile.n + first, scaling.scale);
    const Caster<K> cast(scaling.factor);
#pragma unroll
    for (int p = 0; p < kColumns / 32; ++p) {
      const int column = p * 32 + threadIdx.x % 4 * 8;
      store_pack<lesser(K::kOutWidth, kPack)>(k.out().at(tile.batch, tile.m + row, tile.n + first + column),
                                              k.out().stride[2], columns - column,
                                              gather_eight(cast([&](int j) { return values[p][j]; })));
    }
  }
};

// A swapped tile has few rows, and a thread at most four columns of each. So it stores single bytes.
template <class K>
struct HeldRun<K, true> {
  static constexpr int kRows = K::kTileM / 4, kColumns = kTileColumns<K>;
  static constexpr int kInSlab = K::kGated ? 1 : 2, kHeld = K::kSlabs * kInSlab;
  Pack<typename K::In> values;
  int row, columns;
  float amax;

  KJ_FN static int column(int j) { return column_of<K>(Sums<K>::left(j / kInSlab, j % kInSlab * 2)); }

  KJ_FN void take(const K& k, const Tile& tile, const Sums<K>& sums, int i, int) {
    row = sums.right(i / 2 * 4 + i % 2);
    columns = tile.m + row < tile.m_end ? tile.n_end - tile.n : 0;
    values = make_pack<typename K::In>([&](int j) {
      if (j >= kHeld) return 0.0f;
      const float value = result(k, tile, sums, j / kInSlab, (i / 2 * kInSlab + j % kInSlab) * 2 + i % 2);
      return column(j) < columns ? value : 0;
    });
    amax = pack_amax(values);
  }

  KJ_FN void store(const K& k, const Tile& tile, Scaling scaling) const {
    if (columns > 0 && column(0) == 0 && Cluster<K>::column() == 0)
      store_run_scale(k, tile.batch, tile.m + row, tile.n, scaling.scale);
    const u32 codes = Caster<K>(scaling.factor)([&](int j) { return values[j]; }).word[0];
#pragma unroll
    for (int j = 0; j < kHeld; ++j) {
      const u32 code = codes >> 8 * j;
      store_if<1>(column(j) < columns, k.out().at(tile.batch, tile.m + row, tile.n + column(j)), &code);
    }
  }
};

// One run after the other, which takes the fewest registers.
template <class K>
KJ_FN void store_quantized(const K& k, const Tile& tile, const Sums<K>& sums) {
  using Run = HeldRun<K>;
  static_assert(kTileColumns<K> % Run::kColumns == 0 && (K::kPerTensor || !K::kSwap));
  [[maybe_unused]] float amax = 0;
#pragma unroll
  for (int i = 0; i < Run::kRows; ++i) {
#pragma unroll
    for (int first = 0; first < kTileColumns<K>; first += Run::kColumns) {
      Run run;
      run.take(k, tile, sums, i, first);
      run.store(k, tile, scaling_for(k, K::kPerTensor ? 0 : RowLanes<K>::largest(run.amax)));
      amax = fmaxf(amax, run.amax);
    }
  }
  if constexpr (K::kReportsAmax) {
    amax = group_max<32, K::kThreads>(amax);
    if (threadIdx.x % 32 == 0) atomicMax(reinterpret_cast<u32*>(k.amax().data), bits_of(amax));
  }
}

// All rows at once, so that the cluster meets only once.
template <class K>
KJ_FN void store_shared_runs(const K& k, const Tile& tile, const Sums<K>& sums, RunMaxima<K>& maxima) {
  static_assert(kTileColumns<K> * K::kClusterN == kScaledColumns && K::kClusterM == 1 && K::kSplit <= 4);
  HeldRun<K> runs[HeldRun<K>::kRows];
#pragma unroll
  for (int i = 0; i < HeldRun<K>::kRows; ++i) {
    runs[i].take(k, tile, sums, i, 0);
    maxima.send(runs[i].row, runs[i].amax);
  }
  maxima.wait();
#pragma unroll
  for (const HeldRun<K>& run : runs) run.store(k, tile, scaling_for(k, maxima.of(run.row)));
}
