#pragma once

#include "gemm/cuda/gemm_wgmma_maxima.cuh"
#include "quantize/cuda/quantize_cast.cuh"

// Stores a tile as FP8.

// Each of four neighbouring lanes has two codes from each of four eights of columns, and gets one whole
// eight.
template <class T>
KJ_FN Pack<T> gather_eight(Pack<T> codes) {
  u32 &low = codes.word[0], &high = codes.word[1];
  const auto interleave = [&] { codes = {__byte_perm(low, high, 0x5410), __byte_perm(low, high, 0x7632)}; };
  trade(low, high, 2);
  interleave();
  trade(low, high, 1);
  interleave();
  return codes;
}

// A run of columns in one row of a tile. `columns` counts from `first` to the output's edge, if the row
// exists.
struct RunPlace {
  int row, first, columns;
};

// What a thread holds of its i-th run. The values are rounded to K::In, and are zeros past the edge.
template <class K, bool kSwapped = K::kSwap>
struct HeldRun {
  static constexpr int kColumns = K::kPerTensor ? 32 : lesser(kTileColumns<K>, kScaledColumns);
  static constexpr int kInRow = kTileColumns<K> / kColumns, kCount = 2 * K::kMmaTiles * kInRow;
  static_assert(kTileColumns<K> % kColumns == 0);
  Pack<typename K::In> values[kColumns / 32];
  RunPlace place;
  float amax;

  KJ_FN void take(const K& k, const Tile& tile, const Sums<K>& sums, int i) {
    const int mma_tile = i / kInRow / 2, lower = i / kInRow % 2, first = i % kInRow * kColumns;
    const int row = sums.left(mma_tile, 2 * lower);
    place = {row, first, tile.m + row < tile.m_end ? tile.n_end - tile.n - first : 0};
    const bool ragged = k.out().shape[2] % kColumns != 0;
    Pack<typename K::In> largest{};
#pragma unroll
    for (int p = 0; p < kColumns / 32; ++p) {
      values[p] = make_pack<typename K::In>([&](int j) {
        const int at = first / 2 + p * 16 + j / 2 * 4 + lower * 2 + j % 2;
        const float value = result(k, tile, sums, mma_tile, at);
        return ragged && sums.right(at) - first >= place.columns ? 0 : value;
      });
      keep_larger(largest, values[p]);
    }
    amax = place.columns > 0 ? pack_amax(largest) : 0;
  }

  KJ_FN void store(const K& k, const Tile& tile, const Caster<K>& cast) const {
#pragma unroll
    for (int p = 0; p < kColumns / 32; ++p) {
      const int column = p * 32 + threadIdx.x % 4 * 8;
      store_pack<lesser(K::kOutWidth, kPack)>(
          k.out().at(tile.batch, tile.m + place.row, tile.n + place.first + column), k.out().stride[2],
          place.columns - column, gather_eight(cast([&](int j) { return values[p][j]; })));
    }
  }
};

// A swapped tile has few rows, and a thread at most four columns of each. So it stores single bytes.
template <class K>
struct HeldRun<K, true> {
  static constexpr int kCount = K::kTileM / 4, kInMmaTile = K::kGated ? 1 : 2,
                       kHeld = K::kMmaTiles * kInMmaTile;
  static_assert(K::kPerTensor || K::kSharesRuns);
  Pack<typename K::In> values;
  RunPlace place;
  float amax;

  KJ_FN static int column(int j) { return column_of<K>(Sums<K>::left(j / kInMmaTile, j % kInMmaTile * 2)); }

  KJ_FN void take(const K& k, const Tile& tile, const Sums<K>& sums, int i) {
    const int row = sums.right(i / 2 * 4 + i % 2);
    place = {row, 0, tile.m + row < tile.m_end ? tile.n_end - tile.n : 0};
    amax = 0;
    values = make_pack<typename K::In>([&](int j) {
      if (j >= kHeld) return 0.0f;
      const float value =
          result(k, tile, sums, j / kInMmaTile, (i / 2 * kInMmaTile + j % kInMmaTile) * 2 + i % 2);
      return column(j) < place.columns ? value : 0;
    });
#pragma unroll
    for (int j = 0; j < kHeld; ++j) amax = max_abs(amax, values[j]);
  }

  KJ_FN void store(const K& k, const Tile& tile, const Caster<K>& cast) const {
    const u32 codes = cast([&](int j) { return values[j]; }).word[0];
#pragma unroll
    for (int j = 0; j < kHeld; ++j) {
      const u32 code = codes >> 8 * j;
      store_if<1>(column(j) < place.columns, k.out().at(tile.batch, tile.m + place.row, tile.n + column(j)),
                  &code);
    }
  }
};

template <class K>
KJ_FN void store_with_one_scale(const K& k, const Tile& tile, const Sums<K>& sums) {
  const Caster<K> cast(scaling_for(k, 0).factor);
  [[maybe_unused]] float amax = 0;
#pragma unroll
  for (int i = 0; i < HeldRun<K>::kCount; ++i) {
    HeldRun<K> run;
    run.take(k, tile, sums, i);
    run.store(k, tile, cast);
    amax = fmaxf(amax, run.amax);
  }
  if constexpr (K::kReportsAmax) {
    amax = group_max<32, K::kThreads>(amax);
    if (threadIdx.x % 32 == 0) atomicMax(reinterpret_cast<u32*>(k.amax().data), bits_of(amax));
  }
}

// A scale takes a long chain of divisions and branches. So the lanes that hold the same runs work out one
// each, all at once, and pass them round.
template <class K>
KJ_FN void store_with_run_scales(const K& k, const Tile& tile, const Sums<K>& sums, RunMaxima<K>& maxima) {
  using Lanes = RowLanes<K>;
  constexpr int kRuns = HeldRun<K>::kCount;
  static_assert(kRuns <= Lanes::kCount);
  HeldRun<K> runs[kRuns];
  RunPlace own{};
  float amax = 0;
#pragma unroll
  for (int i = 0; i < kRuns; ++i) {
    runs[i].take(k, tile, sums, i);
    const float largest = Lanes::largest(runs[i].amax);
    if (i == 0 || Lanes::place() == i) own = runs[i].place, amax = largest;
  }
  const bool owns = Lanes::place() < kRuns;
  if constexpr (K::kSharesRuns) amax = maxima.exchange(own.row, amax, owns);
  const Scaling scaling = scaling_for(k, amax);
  const Caster<K> cast(scaling.factor);
#pragma unroll
  for (int i = 0; i < kRuns; ++i) runs[i].store(k, tile, cast.of_lane(Lanes::lane_at(i)));
  if (owns && own.columns > 0 && maxima.is_first_source())
    store_run_scale(k, tile.batch, tile.m + own.row, tile.n + own.first, scaling.scale);
}

template <class K>
KJ_FN void store_quantized(const K& k, const Tile& tile, const Sums<K>& sums, RunMaxima<K>& maxima) {
  if constexpr (K::kPerTensor) {
    store_with_one_scale(k, tile, sums);
  } else {
    store_with_run_scales(k, tile, sums, maxima);
  }
}
