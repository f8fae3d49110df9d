#pragma once

#include "gemm/cuda/gemm_wgmma_shared.cuh"

// Where a tile's units of 4-bit weights lie in a matrix and in a stage. Gate and up are a run each.
template <class K>
class PackedRuns {
  using B = Factor<K, true>;
  static constexpr u32 kRuns = B::kGated ? 2 : 1, kUnitBytes = PackedRow<K>::kUnitBytes;
  // Up may begin within a unit.
  static constexpr u32 kRunUnits = B::kTile / kRuns / kUnitRows + (B::kGated ? 1 : 0);
  static_assert(kRuns * kRunUnits * kUnitBytes <= K::kLeftBytes);

  KJ_FN static u32 first_unit(const Tile& tile, u32 run) { return u32(tile.row<B>(8 * run)) / kUnitRows; }

  KJ_FN static u32 run_bytes(const Tile& tile, u32 run) {
    const u32 last = tile.row<B>(B::kTile - 1 - 8 * (kRuns - 1 - run));
    return (last / kUnitRows + 1 - first_unit(tile, run)) * kUnitBytes;
  }

 public:
  KJ_FN static u32 bytes(const Tile& tile) {
    return run_bytes(tile, 0) + (B::kGated ? run_bytes(tile, 1) : 0);
  }

  KJ_FN static void load(const K& k, const Tile& tile, int step, u32 stage, u32 barrier, u64 policy) {
#pragma unroll
    for (u32 run = 0; run < kRuns; ++run) {
      load_bytes(stage + run * kRunUnits * kUnitBytes,
                 k.packed(tile.b_part_of<B>(8 * run)).at(tile.batch, step, first_unit(tile, run)),
                 run_bytes(tile, run), barrier, policy);
    }
  }

  // A row of the tile, counted from the first one of the stage. One past the end stands for the last that
  // exists.
  KJ_FN static u32 row_in_stage(const Tile& tile, u32 offset) {
    const u32 run = offset / 8 % kRuns;
    return tile.row<B>(offset) + (run * kRunUnits - first_unit(tile, run)) * kUnitRows;
  }

  // One of a thread's two rows in the first MMA tile. Past the end a stage has old data, whose sums are never
  // stored. Without a clamp the other MMA tile's rows are a constant away, which saves registers.
  KJ_FN static u32 own_row(const Tile& tile, int i) {
    const u32 offset = Sums<K>::left(0, 2 * i);
    if (!B::kGated) return offset;
    return offset / 16 * 8 + offset % 8 +
           i * (kRunUnits * kUnitRows + (B::kPaired ? 0 : tile.n_end % kUnitRows));
  }
  static constexpr u32 kMmaTileBytes = 64 / kRuns / kUnitRows * kUnitBytes;
};
