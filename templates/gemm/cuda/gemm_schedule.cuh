#pragma once

#include "base/cuda/grid.cuh"
#include "gemm/cuda/gemm_cluster.cuh"

// One block's piece of the output. In a cluster it may lie wholly outside the matrix: the block must still
// keep step with its peers, and stores nothing.
struct Tile {
  u32 batch;
  int m, n;
  int m_end, n_end;  // Of its group's rows, and of the output's columns.
  int group_rows;

  template <class Side>
  KJ_FN int first() const {
    return Side::kIsB ? n : m;
  }
  template <class Side>
  KJ_FN int end() const {
    return Side::kIsB ? n_end : m_end;
  }
  // A row of the tile, or the nearest one that exists. Gate and up alternate in eights, which puts each pair
  // in one thread whichever way round the tensor cores take the operands.
  template <class Side>
  KJ_FN int row(u32 offset) const {
    if (Side::kGated) return min(n + int(offset / 16 * 8 + offset % 8), n_end - 1) + offset / 8 % 2 * n_end;
    return min(first<Side>() + int(offset), end<Side>() - 1);
  }
};

// Numbers the clusters' pieces of work. Each warp looks up its block's tiles for itself, with all of its
// lanes.
template <class K>
class TileOrder {
 public:
  // False past the last one. `index` may never be less than in the call before.
  KJ_FN bool find(const K& k, u32 index, Tile& tile) {
    const u32 across = ceil_div(k.out().shape[2], kCols);
    tile = {0, 0, 0, int(k.a().shape[1]), int(k.out().shape[2])};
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
    const u32 top = index / (kBand * across) * kBand, height = min(down - top, kBand);
    index -= top * across;
    const u32 column = height == 1 ? index : index / height;
    tile.m += (top + index - column * height) * kRows + Cluster<K>::row() * K::kTileM;
    tile.n = column * kCols + Cluster<K>::column() * kTileColumns<K>;
    return true;
  }

 private:
  static constexpr int kRows = K::kTileM * K::kClusterM, kCols = kTileColumns<K> * K::kClusterN;
  // The tiles in flight then form about a square.
  static constexpr u32 kBand = (K::kTileM * K::kTileN > 128 * 128 ? 2048 : 1024) / kRows;

  // Past 32 groups whose tiles all come before `index`. Sums are far quicker than running totals.
  KJ_FN bool skips(u32 rows, u32 all_rows, u32 across, u32 index) {
    constexpr u32 kMost = 1 << 26;  // So that 32 cannot overflow.
    const u32 more_rows = __reduce_add_sync(kAllLanes, min(rows, kMost));
    const u32 tiles_end = tile_ + __reduce_add_sync(kAllLanes, (rows + kRows - 1) / kRows * across);
    const bool clipped = K::kGroups == Groups::stacked && (more_rows >= kMost || row_ + more_rows > all_rows);
    if (clipped || tiles_end > index) return false;
    row_ += more_rows, tile_ = tiles_end;
    return true;
  }

  KJ_FN static u32 rows_in_lane(const K& k, u32 first_group) {
    const u32 group = first_group + threadIdx.x % 32;
    return group < k.b().shape[0] ? rows_of_group(k, group) : 0;
  }

  // The loads are in flight together: behind the weights, each takes over a microsecond.
  KJ_FN void skip_ahead(const K& k, u32 across, u32 index) {
    constexpr int kAhead = 8;
    const u32 groups = k.b().shape[0];
    u32 rows[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) rows[i] = 32 * i < groups ? rows_in_lane(k, group_ + 32 * i) : 0;
    pin(rows);
#pragma unroll
    for (int i = 0; i < kAhead && 32 * i < groups; ++i, group_ += 32) {
      if (!skips(rows[i], k.a().shape[1], across, index)) return;
    }
  }

  // Each lane looks at one group. Indices only grow, so the search resumes at the 32 groups where it ended.
  // Leaves `index` relative to the group, and the group's first row in tile.m.
  KJ_FN bool find_group(const K& k, u32 across, u32& index, Tile& tile) {
    const u32 lane = threadIdx.x % 32, all_rows = k.a().shape[1];
    const u32 groups = k.b().shape[0];
    for (; group_ < groups; group_ += 32) {
      if (groups > 32) skip_ahead(k, across, index);
      u32 start = 0, end = rows_in_lane(k, group_);
      if constexpr (K::kGroups == Groups::stacked) {
        end = min(row_ + running_total(end, all_rows), all_rows);
        start = __shfl_up_sync(kAllLanes, end, 1);
        if (lane == 0) start = row_;
      }
      const u32 tiles = (end - start + kRows - 1) / kRows * across;
      const u32 tiles_end = tile_ + running_total(tiles);
      const u32 owner = __popc(__ballot_sync(kAllLanes, tiles_end <= index));
      if (owner < 32) {
        tile.batch = group_ + owner;
        tile.m = __shfl_sync(kAllLanes, start, owner);
        tile.m_end = __shfl_sync(kAllLanes, end, owner);
        index -= __shfl_sync(kAllLanes, tiles_end - tiles, owner);
        return true;
      }
      row_ = __shfl_sync(kAllLanes, end, 31);
      tile_ = __shfl_sync(kAllLanes, tiles_end, 31);
    }
    return false;
  }

  u32 group_ = 0, row_ = 0, tile_ = 0;  // Where the current 32 groups begin.
};
