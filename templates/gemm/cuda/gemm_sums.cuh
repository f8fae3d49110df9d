#pragma once

#include "base/cuda/wgmma.cuh"
#include "gemm/cuda/gemm_schedule.cuh"

// The tensor cores multiply a left operand, in MMA tiles of 64 rows, by a right one of any multiple of 8.
// K::kSwap puts the weights on the left, so that a tile can fit the number of tokens closely.
template <class K>
using Left = Factor<K, K::kSwap>;
template <class K>
using Right = Factor<K, !K::kSwap>;

// A warpgroup's accumulators.
template <class K>
struct Sums {
  static constexpr int kCount = Right<K>::kTile / 2;
  float value[K::kMmaTiles][kCount];
  static constexpr int kHeld = kCount / (K::kGated ? 4 : 2);
  u32 held[K::kMmaTiles][kHeld];  // Of an input of the epilogue; see gemm_held_input.cuh.

  // Within the tile, for value[mma_tile][i].
  KJ_FN static int left(int mma_tile, int i) {
    const u32 warpgroup = threadIdx.x / 128 % (Left<K>::kTile / 64 / K::kMmaTiles);
    return (warpgroup * K::kMmaTiles + mma_tile) * 64 + fragment_row(i);
  }
  KJ_FN static int right(int i) { return fragment_column(i); }

  template <class Visit>
  KJ_FN void for_each(Visit visit) {
#pragma unroll
    for (int mma_tile = 0; mma_tile < K::kMmaTiles; ++mma_tile) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) visit(value[mma_tile][i], mma_tile, i);
    }
  }

  // With K::kGateBeforeUp a stage has all of gate's rows and then all of up's, and so have the sums in the
  // main loop. This is the place of sum `i` once the two alternate in eights, as everything else has them.
  KJ_FN static constexpr int alternated(int i) {
    return i % (kCount / 2) / 4 * 8 + i / (kCount / 2) * 4 + i % 4;
  }

  // It only renames registers.
  KJ_FN void alternate() {
    float staged[K::kMmaTiles][kCount];
    for_each([&](float sum, int mma_tile, int i) { staged[mma_tile][alternated(i)] = sum; });
    for_each([&](float& sum, int mma_tile, int i) { sum = staged[mma_tile][i]; });
  }

  KJ_FN void clear() {
    for_each([](float& sum, int, int) { sum = 0; });
  }
};

// One side's scales for one part of a step, in shared memory: one for each kSpan rows of the tile. The
// planner picks a span that no block's edge can fall within, and it is 1 or a multiple of 8. Gate and up have
// one each.
template <class K, class Side>
struct alignas(16) StagedScales {
  static constexpr int kSpan = Side::kIsB ? K::kScaleSpanB : K::kScaleSpanA;
  static constexpr int kKinds = Side::kGated && Side::kBlockScaled && kSpan > 1 ? 2 : 1;
  static constexpr int kCount = Side::kTile / kSpan * kKinds;
  // A group starts at any row, and a bulk copy at a multiple of four.
  static constexpr bool kShifted = Side::kBlockScaled && !Side::kIsB && K::kGroups == Groups::stacked;
  // Of these that a stage has. With exponents, each value is the word that has those of all parts.
  static constexpr int kInStage = Side::kExponents ? 1 : K::kParts;
  float value[kCount + (kShifted ? 4 : 0)];

  KJ_FN static int slot(int part) { return Side::kExponents ? 0 : part; }
  KJ_FN static float scale(float staged, int part) {
    return Side::kExponents ? scale_value(u8(bits_of(staged) >> 8 * part)) : staged;
  }
  KJ_FN static int shift(const Tile& tile) { return kShifted ? tile.m & 3 : 0; }
  KJ_FN static u32 index_of(u32 row) { return row / kSpan * kKinds + row / 8 % kKinds; }
};

template <class K, class Side>
using StageOfScales = StagedScales<K, Side>[StagedScales<K, Side>::kInStage];

// By kThreads threads, asynchronously. Any strides serve, since each scale is copied by itself.
template <int kThreads, class K, class Side, int kInStage>
KJ_FN void fetch_scales(const K& k, const Tile& tile, int step, StagedScales<K, Side> (&parts)[kInStage]) {
  using Scales = StagedScales<K, Side>;
  // A row's last word of exponents may end in padding, which could be NaN.
  const int bytes = Side::kExponents ? lesser<int>(Side::scales(k).shape[2] - step * 4, 4) : 4;
#pragma unroll
  for (int part = 0; part < kInStage; ++part) {
#pragma unroll
    for (int first = 0; first < Scales::kCount; first += kThreads) {
      const u32 i = first + threadIdx.x % kThreads;
      if (i >= Scales::kCount) continue;
      const u32 offset = i / Scales::kKinds * Scales::kSpan + i % Scales::kKinds * 8;
      const int row = tile.row<Side>(offset);
      copy_async<4>(shared_address(&parts[part].value[Scales::shift(tile) + i]),
                    Side::scale(k, tile.batch, row, step * K::kParts + part, tile.b_part_of<Side>(offset)),
                    bytes);
    }
  }
}

// The scales of one part that a thread needs, in registers, so that their stage can be released early.
template <class K>
struct StepScales {
  using Lefts = StagedScales<K, Left<K>>;
  using Rights = StagedScales<K, Right<K>>;
  static constexpr bool kByColumn = Rights::kSpan == 1;
  // A thread's two rows then have one scale, and the compiler halves the products of scales.
  static constexpr bool kRowsAlike = Lefts::kSpan % 16 == 0 && Lefts::kKinds == 1;
  float left[K::kMmaTiles][2];
  float right[kByColumn ? Right<K>::kTile / 4 : Rights::kCount];

  // Where neither side has block scales.
  KJ_FN StepScales() {
#pragma unroll
    for (auto& rows : left) rows[0] = rows[1] = 1;
#pragma unroll
    for (float& scale : right) scale = 1;
  }

  KJ_FN StepScales(const Tile& tile, const Lefts* staged_lefts, const Rights* staged_rights, int part) {
    const float* lefts = staged_lefts[Lefts::slot(part)].value + Lefts::shift(tile);
    const float* rights = staged_rights[Rights::slot(part)].value + Rights::shift(tile);
#pragma unroll
    for (int i = 0; i < 2 * K::kMmaTiles; ++i) {
      const int row = Sums<K>::left(i / 2, kRowsAlike ? 0 : i * 2);
      left[i / 2][i % 2] = Left<K>::kBlockScaled ? Lefts::scale(lefts[Lefts::index_of(row)], part) : 1;
    }
#pragma unroll
    for (int i = 0; i < int(sizeof right / sizeof(float)); ++i) {
      const int at = kByColumn ? Sums<K>::right(i / 2 * 4 + i % 2) : i;
      right[i] = Right<K>::kBlockScaled ? Rights::scale(rights[at], part) : 1;
    }
  }

  KJ_FN void add_to(auto& receipt) const {
#pragma unroll
    for (const float scale : right) receipt.add(Right<K>::kBlockScaled ? scale : 0);
#pragma unroll
    for (int i = 0; i < 2 * K::kMmaTiles; ++i) receipt.add(Left<K>::kBlockScaled ? left[i / 2][i % 2] : 0);
  }

  // The tensor cores keep about 14 bits of a sum, so each part's moves to float32 here.
  template <int kCount>
  KJ_FN void promote(Sums<K>& sums, int mma_tile, const float (&partial)[kCount], int first = 0) const {
#pragma unroll
    for (int i = first; i < first + kCount; ++i) {
      const int j = K::kGateBeforeUp ? Sums<K>::alternated(i) : i;
      const float scale =
          left[mma_tile][i / 2 % 2] * right[kByColumn ? j / 4 * 2 + j % 2 : Rights::index_of(j / 4 * 8)];
      sums.value[mma_tile][i] = fused(partial[i - first], scale, sums.value[mma_tile][i]);
    }
  }
};
