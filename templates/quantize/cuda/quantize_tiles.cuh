#pragma once

#include "quantize/cuda/quantize_cast.cuh"
#include "quantize/cuda/quantize_staging.cuh"

// Quantizes a tile both ways from one read. A line is a row of an output: a row of the tile for the straight
// output, and a column for the flipped one. Each output's views have its own orientation, so blocks are
// K::kBlockRows lines by K::kBlockCols elements on both sides. With a straight output the tile is square.
//
// The loops stay rolled, and both sides share the scale arithmetic, because compile time follows code size.

template <class K>
struct TileQuantizer {
  using In = typename K::In;
  static constexpr u32 kAbreast = StagedTile<K>::kAbreast;
  static constexpr u32 kLines = K::kTileCols + (K::kHasStraight ? K::kTileRows : 0);  // Flipped ones first.
  static constexpr u32 kLanes = K::kThreads / kLines;                                 // That scan one line.
  static constexpr u32 kBlocksPerLine = K::kTileRows / K::kBlockCols;
  // Only the flipped output spreads groups of rows out. The straight one has them where x does.
  static constexpr bool kUnspreads = K::kHasStraight && K::kGroupedAxis == 0;
  using Factors = float[kLines][kBlocksPerLine];

  const K& k;
  StagedTile<K>& tile;
  Region region;
  i64 top;  // Of the tile, in its region.

  // This thread's share of the largest magnitude in one line of a block.
  KJ_FN float scan(bool flipped, u32 line, u32 block) const {
    constexpr u32 kPacks = K::kBlockCols / kPack;
    const u32 start = block * K::kBlockCols;
    if (flipped) {
      // The lanes of the columns in one word divide its rows, in an order that spreads them over the banks.
      u32 largest = 0;
#pragma unroll 1
      for (u32 i = threadIdx.x % (kAbreast * kLanes); i < kPacks; i += kAbreast * kLanes) {
        const u32 pack = kPacks < 8 ? i : (i & ~5) | (i & 1) << 2 | (i >> 2 & 1);
        const auto columns = tile.down(start + pack * kPack, line - line % kAbreast);
#pragma unroll
        for (const u32 word : columns.word) largest = larger_magnitudes<In>(largest, word);
      }
      if (kAbreast > 1) largest = larger_magnitudes<In>(largest, __shfl_xor_sync(kAllLanes, largest, kLanes));
      return max_abs(0, tile.element(largest, line));
    }
    Pack<In> largest{};
#pragma unroll 1
    for (u32 pack = 0; pack < kPacks; pack += kLanes) {
      // Neighbouring lines go in different orders, or they would meet in one bank.
      keep_larger(largest, tile.along(line, start + (pack ^ threadIdx.x % kPacks) * kPack));
    }
    return pack_amax(largest);
  }

  // Stores the scales of both outputs. It leaves a strip at its last tile.
  KJ_FN void find_factors(Factors& factors) {
    const bool flipped = !K::kHasStraight || threadIdx.x / kLanes < K::kTileCols;
    const u32 line = threadIdx.x / kLanes % K::kTileCols;
    auto scales = k.flipped_scale();
    if constexpr (K::kHasStraight) {
      if (!flipped) scales = k.straight_scale();
    }
    const bool unspread = kUnspreads && !flipped;
    const i64 row = region.row + top + (unspread ? region.shift : 0);
    const i64 rows = unspread ? k.x().shape[2] : k.padded_rows(), cols = k.padded_cols();
    const i64 down = u64((flipped ? region.col : row) + line) / K::kBlockRows;
    const i64 first_across = u64(flipped ? row : region.col) / K::kBlockCols;
    const i64 blocks_down = ceil_div(flipped ? cols : rows, K::kBlockRows);
    const i64 blocks_across = K::kWholeColumns ? 1 : ceil_div(flipped ? rows : cols, K::kBlockCols);

    constexpr int kGroup = kLanes * K::kBlockRows;
#pragma unroll 1
    for (u32 block = 0; block < kBlocksPerLine; ++block) {
      float amax = scan(flipped, line, block);
#pragma unroll 1
      while (K::kWholeColumns && top + K::kTileRows < region.rows_out) {
        tile.load(k, region, top += K::kTileRows);
        amax = fmaxf(amax, scan(flipped, line, block));
      }
      const Scaling scaling = scaling_for(k, group_max<kGroup, K::kThreads>(amax));
      factors[threadIdx.x / kLanes][block] = scaling.factor;
      const i64 across = first_across + block;
      if (unspread && top + line >= region.rows_in) continue;  // That row is the next group's.
      if (threadIdx.x % kGroup == 0 && down < blocks_down && across < blocks_across) {
        store_scale(scales, region.batch, down, across, blocks_down, blocks_across, scaling.scale);
      }
    }
    __syncthreads();
  }

  // Sixteen lanes take a run of one line, so that their stores fill a cache line. Down a column only eight
  // lie in different banks, but a strip has too few columns for such short runs.
  template <bool kFlipped, int kWidth, class Factor>
  KJ_FN void store(const View<typename K::Out, 4>& q, Factor factor) const {
    constexpr int kRun = kFlipped && !K::kWholeColumns ? 8 : 16;
    constexpr int kAtOnce = kFlipped ? kAbreast : 1, kStep = K::kThreads / kRun * kAtOnce;  // Lines.
    // The planner cannot count on a named extent being a multiple of 8, but most launches' are.
    const bool whole = kFlipped && kWidth < kPack && q.stride[3] == 1 &&
                       (u64(q.data) | q.shape[3] | q.stride[0] | q.stride[1] | q.stride[2]) % kPack == 0;
    constexpr bool kUnspread = kUnspreads && !kFlipped;
    const i64 row = region.row + top + (kUnspread ? region.shift : 0);
    const int rows = lesser<i64>((kUnspread ? region.rows_in : region.rows_out) - top, K::kTileRows);
    const int cols = region.cols_out;
#pragma unroll 1
    for (u32 run = 0; run < K::kTileRows; run += kRun * kPack) {
      const int first_line = threadIdx.x / kRun * kAtOnce, at = run + threadIdx.x % kRun * kPack;
      auto* to = q.at(region.batch.outer, region.batch.inner, (kFlipped ? region.col : row) + first_line,
                      (kFlipped ? row : region.col) + at);
#pragma unroll 1
      for (int line = first_line; line < (kFlipped ? cols : rows); line += kStep, to += kStep * q.stride[2]) {
        const auto values = read<kFlipped>(line, at);
#pragma unroll
        for (int next = 0; next < kAtOnce; ++next) {
          const Caster<K> cast(factor(kFlipped ? line + next : K::kTileCols + line, u32(at) / K::kBlockCols));
          const auto codes = cast([&](int i) {
            if constexpr (kFlipped)
              return tile.element(values.word[i], next);
            else
              return values[i];
          });
          const int count = !kFlipped ? cols - at : line + next < cols ? rows - at : 0;
          if (whole) store_pack<kPack>(to + next * q.stride[2], 1, count, codes);
          if (!whole) store_pack<kWidth>(to + next * q.stride[2], q.stride[3], count, codes);
        }
      }
    }
  }

  template <bool kFlipped>
  KJ_FN auto read(u32 line, u32 at) const {
    if constexpr (kFlipped) {
      return tile.down(at, line);
    } else {
      return tile.along(line, at);
    }
  }
};

// A region is a stack of K::kStack tiles, each an item of work: blocks that run together then write
// neighbouring pieces of the flipped output too. Where a scale covers a whole column, a region is instead a
// strip of any height, which one block reads downwards for its maxima and then upwards to cast.
template <class K>
KJ_FN void quantize_tiles(const K& k) {
  __shared__ typename TileQuantizer<K>::Factors factors;
  auto& tile = shared_as<StagedTile<K>, K::kSharedBytes>();
  begin_after_predecessor(k);
  [[maybe_unused]] float amax = 0;
  float tensor_factor = 0;
  if constexpr (K::kPerTensor) tensor_factor = tensor_scaling(k).factor;
  const auto factor = [&](u32 line, u32 block) {
    return K::kPerTensor ? tensor_factor : factors[line][block];
  };

#pragma unroll 1
  for (u64 item = blockIdx.x; item < k.regions() * K::kStack; item += gridDim.x) {
    const auto top = [&] { return i64(item % K::kStack * K::kTileRows); };
    TileQuantizer<K> work{k, tile, locate_region(k, item / K::kStack, K::kGroupedAxis < 0 ? 0 : top()),
                          top()};
    if (K::kStack > 1 && work.top >= work.region.rows_out) continue;
    tile.load(k, work.region, work.top);
    if constexpr (K::kReportsAmax) amax = fmaxf(amax, tile.amax());
    if constexpr (!K::kPerTensor) work.find_factors(factors);
    if constexpr (K::kHasStraight) work.template store<false, K::kStraightWidth>(k.straight_q(), factor);
    while (true) {
      work.template store<true, K::kFlippedWidth>(k.flipped_q(), factor);
      if (!K::kWholeColumns || work.top == 0) break;
      tile.load(k, work.region, work.top -= K::kTileRows);
    }
  }
  if constexpr (K::kReportsAmax) report_amax(k, amax);
}
