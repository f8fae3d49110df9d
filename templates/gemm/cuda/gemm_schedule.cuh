#pragma once

#include "base/cuda/grid.cuh"
#include "gemm/cuda/gemm_cluster.cuh"
#include "gemm/tile_height.hpp"

// One block's piece of the output. In a cluster it may lie wholly outside the matrix: the block must still
// keep step with its peers, and stores nothing.
struct Tile {
  u32 batch;
  int m, n;
  int m_end;  // Of its group's rows. A tile that can shrink also ends at its own height.
  int n_end;  // Of the output's columns that its part of b makes.
  int group_rows;
  int height;  // K::kTileM, less up to K::kSpareEights eights that this launch can do without.

  // Rows of b are counted within its part.
  template <class Side>
  KJ_FN int first() const {
    if constexpr (Side::kWeightParts > 1) return n - Side::weight_part_at(n).seam;
    return Side::kIsB ? n : m;
  }
  template <class Side>
  KJ_FN int end() const {
    if constexpr (Side::kWeightParts > 1) return n_end - Side::weight_part_at(n).seam;
    return Side::kIsB ? n_end : m_end;
  }
  // A row of the tile, or the nearest one that exists. Gate and up alternate in eights, which puts each pair
  // in one thread whichever way round the tensor cores take the operands.
  template <class Side>
  KJ_FN int row(u32 offset) const {
    if (Side::kPaired) return min(n + int(offset / 16 * 8 + offset % 8), n_end - 1);
    if (Side::kGated) return min(n + int(offset / 16 * 8 + offset % 8), n_end - 1) + offset / 8 % 2 * n_end;
    return min(first<Side>() + int(offset), end<Side>() - 1);
  }
  // The part of b in which that row is counted.
  template <class Side>
  KJ_FN u32 b_part_of(u32 offset) const {
    return Side::kPaired ? offset / 8 % 2 : Side::weight_part_at(n).b_part;
  }
};

// Numbers the clusters' pieces of work. Each warp looks up its block's tiles for itself, with all of its
// lanes.
template <class K>
class TileOrder {
  static_assert(K::kSpareEights == 0 || (K::kSwap && K::kGroups == Groups::none));

 public:
  KJ_FN explicit TileOrder(const K& k)
      : height_(TileHeight{K::kTileM, K::kTileM - 8 * K::kSpareEights, K::kClusterM}.at(k.a().shape[1])) {}

  // False past the last one. `index` may never be less than in the call before.
  KJ_FN bool find(const K& k, u32 index, Tile& tile) {
    const u32 across =
        kHasSeams<K> ? ceil_div(tiles_across(k), K::kClusterN) : ceil_div(k.out().shape[2], kCols);
    tile = {0, 0, 0, int(k.a().shape[1]), int(k.out().shape[2]), 0, height_};
    if constexpr (K::kGroups == Groups::none) {
      const u32 per_batch = u32(ceil_div(tile.m_end, kRows)) * across;
      if (index >= per_batch * k.b().shape[0]) return false;
      if (k.b().shape[0] != 1) tile.batch = index / per_batch, index %= per_batch;
    } else if (!find_group(k, across, index, tile)) {
      return false;
    }

    // Down a band of rows first, so that the tiles in flight share what L2 holds.
    tile.group_rows = tile.m_end - tile.m;
    const u32 down = u32(tile.group_rows + kRows - 1) / kRows;
    const u32 top = index / (kBand * across) * kBand, band = min(down - top, kBand);
    index -= top * across;
    const u32 column = band == 1 ? index : index / band;
    tile.m += ((top + index - column * band) * K::kClusterM + Cluster<K>::row()) * height_;
    if (K::kSpareEights > 0) tile.m_end = min(tile.m_end, tile.m + height_);
    tile.n = column * kCols + Cluster<K>::column() * kTileColumns<K>;
    if constexpr (kHasSeams<K>) {
      const TileColumns columns = tile_columns(k, column * K::kClusterN + Cluster<K>::column());
      tile.n = columns.first, tile.n_end = columns.end;
    }
    return true;
  }

 private:
  static constexpr int kRows = K::kTileM * K::kClusterM, kCols = kTileColumns<K> * K::kClusterN;
  // The tiles in flight then form about a square.
  static constexpr u32 kBand = (K::kTileM * K::kTileN > 128 * 128 ? 2048 : 1024) / kRows;
  static constexpr bool kStacked = K::kGroups == Groups::stacked;

  KJ_FN static u32 tiles_of(u32 rows, u32 across) { return (rows + kRows - 1) / kRows * across; }

  // Leaves `index` relative to the group, and the group's first row in tile.m.
  KJ_FN bool find_group(const K& k, u32 across, u32& index, Tile& tile) {
    // Each tile has a row. With few tokens this spares the last search, which the next kernel waits for.
    if (kStacked && index >= k.a().shape[1] * across) return false;
    u32 owner;
    while ((owner = __popc(__ballot_sync(kAllLanes, tiles_end_ <= index))) == 32) {
      if (next_group_ >= k.b().shape[0]) return false;
      move_window(k, across, index);
    }
    tile.batch = next_group_ - 32 + owner;
    tile.m_end = __shfl_sync(kAllLanes, kStacked ? rows_end_ : rows_, owner);
    if (kStacked) tile.m = __shfl_sync(kAllLanes, rows_end_ - rows_, owner);
    index -= __shfl_sync(kAllLanes, tiles_end_ - tiles_of(rows_, across), owner);
    return true;
  }

  // By 32 groups, and by up to seven times as many again whose tiles all come before `index`. The loads are
  // in flight together, since behind the weights each takes over a microsecond.
  KJ_FN void move_window(const K& k, u32 across, u32 index) {
    constexpr int kWindows = 8;
    constexpr u32 kMostRows = 1 << 26;  // So that 32 cannot overflow.
    const u32 groups = k.b().shape[0], all_rows = k.a().shape[1];
    u32 rows[kWindows];
#pragma unroll
    for (int i = 0; i < kWindows; ++i) {
      const u32 group = next_group_ + 32 * i + threadIdx.x % 32;
      const u32 nearest = 32 * i < groups ? rows_of_group(k, min(group, groups - 1)) : 0;
      rows[i] = group < groups ? nearest : 0;
    }
    pin(rows);
    u32 row = __shfl_sync(kAllLanes, rows_end_, 31), tiles = __shfl_sync(kAllLanes, tiles_end_, 31);
    rows_ = rows[0], next_group_ += 32;
    bool skips = true;
#pragma unroll
    for (int i = 1; i < kWindows && 32 * i < groups; ++i) {  // Sums are far quicker than running totals.
      const u32 more_rows = kStacked ? __reduce_add_sync(kAllLanes, min(rows[i - 1], kMostRows)) : 0;
      const u32 more_tiles = __reduce_add_sync(kAllLanes, tiles_of(rows[i - 1], across));
      skips &= (more_rows < kMostRows) & (row + more_rows <= all_rows) & (tiles + more_tiles <= index);
      if (skips) row += more_rows, tiles += more_tiles, rows_ = rows[i], next_group_ += 32;
    }
    if constexpr (kStacked) {  // Groups end where `a` does.
      rows_end_ = min(row + running_total(rows_, all_rows), all_rows);
      const u32 before = __shfl_up_sync(kAllLanes, rows_end_, 1);
      rows_ = rows_end_ - (threadIdx.x % 32 == 0 ? row : before);
    }
    tiles_end_ = tiles + running_total(tiles_of(rows_, across));
  }

  const int height_;
  // The window is the 32 groups before next_group_, one in each lane. Indices only grow, so most tiles are
  // found in the window of the tile before.
  u32 next_group_ = 0, rows_ = 0, rows_end_ = 0, tiles_end_ = 0;
};
