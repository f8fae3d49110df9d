#pragma once

#include "gemm/cuda/gemm_wgmma_shared.cuh"

// Where a tile's units of 4-bit weights lie in a matrix and in a stage. Gate and up are a run each. Rows past
// the end stand for the last one that exists, so no thread reads what was not loaded.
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

  // A row of the tile, counted from the first one of the stage.
  KJ_FN static u32 row_in_stage(const Tile& tile, u32 offset) {
    const u32 run = offset / 8 % kRuns;
    return tile.row<B>(offset) + (run * kRunUnits - first_unit(tile, run)) * kUnitRows;
  }
};
