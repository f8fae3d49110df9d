#pragma once

#include "base/cuda/grid.cuh"
#include "gemm/gemm.hpp"

// A block's place in its cluster. The cluster takes kClusterM by kClusterN neighbouring tiles, and kSplit
// blocks divide the K of each. Blocks with the same part of K load their common operands once, by multicast.
template <class K>
struct Cluster {
  static constexpr u32 kTiles = K::kClusterM * K::kClusterN, kBlocks = kTiles * K::kSplit;

  KJ_FN static u32 index() { return blockIdx.x / kBlocks; }
  KJ_FN static u32 count() { return gridDim.x / kBlocks; }

  KJ_FN static u32 rank() { return blockIdx.x % kBlocks; }
  KJ_FN static u32 row() { return rank() % K::kClusterM; }
  KJ_FN static u32 column() { return rank() / K::kClusterM % K::kClusterN; }
  KJ_FN static u32 part() { return rank() / kTiles; }
  KJ_FN static u32 rank_of(u32 row, u32 column, u32 part) {
    return part * kTiles + column * K::kClusterM + row;
  }

  // The steps of K that this block sums.
  KJ_FN static int first_step(const K& k) { return step_boundary(k, part()); }
  KJ_FN static int end_step(const K& k) { return step_boundary(k, part() + 1); }
  KJ_FN static int steps(const K& k) { return end_step(k) - first_step(k); }

  // Those of one tile. For whole warps.
  KJ_FN static Steps steps_of(const K& k, u32 batch) {
    if constexpr (K::kDividesK) {
      const Steps steps = steps_of_group(k, batch);
      // So that the compiler knows them to be the same in all lanes.
      return {__shfl_sync(kAllLanes, steps.first, 0), __shfl_sync(kAllLanes, steps.end, 0)};
    } else {
      return {first_step(k), end_step(k)};
    }
  }

 private:
  KJ_FN static int step_boundary(const K& k, u32 part) {
    return u32(ceil_div(k.a().shape[2], kDepth)) * part / K::kSplit;
  }
};
