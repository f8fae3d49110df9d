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
template <class K, bool = kCastsColumns<K>>
struct HeldRun {
  static constexpr int kColumns = K::kPerTensor ? 32 : lesser(kTileColumns<K>, kScaledColumns);
  static constexpr int kQuads = 32 * K::kTeamWarpgroups;  // Of lanes, with a row each.
  static constexpr int kInRow = kTileColumns<K> / kColumns, kCount = ceil_div(K::kTileM, kQuads) * kInRow;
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

  KJ_FN void take(const K&, const Tile& tile, const typename WgmmaShared<K>::Transposed& results, int i) {
    const int row = i / kInRow * kQuads + threadIdx.x / 4, first = i % kInRow * kColumns;
    place = {row, first, row < K::kTileM && tile.m + row < tile.m_end ? tile.n_end - tile.n - first : 0};
    const u16* own = &results.rows[min(row, K::kTileM - 1)][first + threadIdx.x % 4 * 8];
    Pack<typename K::In> largest{};
#pragma unroll
    for (int p = 0; p < kColumns / 32; ++p) {
      const uint4 words = *reinterpret_cast<const uint4*>(own + p * 32);
      keep_larger(largest, values[p] = {words.x, words.y, words.z, words.w});
    }
    amax = place.columns > 0 ? pack_amax(largest) : 0;
  }

  KJ_FN void store(const K& k, const Tile& tile, const Caster<K>& cast) const {
#pragma unroll
    for (int p = 0; p < kColumns / 32; ++p) {
      const int column = p * 32 + threadIdx.x % 4 * 8;
      const auto codes = cast([&](int j) { return values[p][j]; });
      store_pack<lesser(K::kOutWidth, kPack)>(
          k.out().at(tile.batch, tile.m + place.row, tile.n + place.first + column), k.out().stride[2],
          place.columns - column, K::kTransposes ? codes : gather_eight(codes));
    }
  }
};

// The tile has few rows, and a thread at most four columns of each. So it stores single bytes.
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
KJ_FN void store_with_one_scale(const K& k, const Tile& tile, const auto& results) {
  const Caster<K> cast(scaling_for(k, 0).factor);
  [[maybe_unused]] float amax = 0;
#pragma unroll
  for (int i = 0; i < HeldRun<K>::kCount; ++i) {
    HeldRun<K> run;
    run.take(k, tile, results, i);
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
KJ_FN void store_with_run_scales(const K& k, const Tile& tile, const auto& results, RunMaxima<K>& maxima) {
  using Lanes = RowLanes<K>;
  constexpr int kRuns = HeldRun<K>::kCount;
  static_assert(kRuns <= Lanes::kCount);
  HeldRun<K> runs[kRuns];
  RunPlace own{};
  float amax = 0;
#pragma unroll
  for (int i = 0; i < kRuns; ++i) {
    runs[i].take(k, tile, results, i);
    const float largest = Lanes::largest(runs[i].amax);
    if (i == 0 || Lanes::place() == i) own = runs[i].place, amax = largest;
  }
  const bool exists = !K::kTransposes || own.row < K::kTileM, owns = Lanes::place() < kRuns && exists;
  if constexpr (K::kSharesRuns) amax = maxima.exchange(exists ? own.row : 0, amax, owns);
  const Scaling scaling = scaling_for(k, amax);
  const Caster<K> cast(scaling.factor);
#pragma unroll
  for (int i = 0; i < kRuns; ++i) runs[i].store(k, tile, cast.of_lane(Lanes::lane_at(i)));
  if (owns && own.columns > 0 && maxima.is_first_source())
    store_run_scale(k, tile.batch, tile.m + own.row, tile.n + own.first, scaling.scale);
}

// For the whole team. Columns past the edge become zeros.
template <class K>
KJ_FN void transpose(const K& k, const Tile& tile, const Sums<K>& sums, WgmmaShared<K>& shared) {
  static_assert(K::kSwap && K::kTeams == 1 && K::kSplit == 1 && sizeof(typename K::In) == 2);
  constexpr int kAcross = K::kGated ? 1 : 2;  // Matrices of 8 by 8 in a warp's columns.
  const u32 lane = threadIdx.x % 32;
  sync_threads(kTransposeBarrier, 128 * K::kTeamWarpgroups);  // The last tile's have been read.
#pragma unroll
  for (int mma_tile = 0; mma_tile < K::kMmaTiles; ++mma_tile) {
    const u32 first = sums.left(mma_tile, 0) / 16 * 8 * kAcross;
#pragma unroll
    for (int row = 0; row < K::kTileM; row += 8) {
      u32 words[kAcross];
#pragma unroll
      for (int i = 0; i < kAcross; ++i) {
        const int at = (row / 8 * kAcross + i) * 2;
        words[i] = narrow_pair<typename K::In>(result(k, tile, sums, mma_tile, at),
                                               result(k, tile, sums, mma_tile, at + 1));
        const bool ragged = k.out().shape[2] % kScaledColumns != 0;
        if (ragged && tile.n + int(first + 8 * i + lane / 4) >= tile.n_end) words[i] = 0;
      }
      store_transposed<kAcross>(
          shared_address(&shared.transposed.rows[row + lane % 8][first + lane / 8 % kAcross * 8]), words);
    }
  }
  sync_threads(kTransposeBarrier, 128 * K::kTeamWarpgroups);
}

template <class K>
KJ_FN void store_quantized(const K& k, const Tile& tile, const Sums<K>& sums, WgmmaShared<K>& shared,
                           RunMaxima<K>& maxima) {
  const auto store = [&](const auto& results) {
    if constexpr (K::kPerTensor) {
      store_with_one_scale(k, tile, results);
    } else {
      store_with_run_scales(k, tile, results, maxima);
    }
  };
  if constexpr (K::kTransposes) {
    transpose(k, tile, sums, shared);
    store(shared.transposed);
  } else {
    store(sums);
  }
}
