#pragma once

#include "gemm/cuda/gemm_wgmma_shared.cuh"
#include "gemm/gemm_cast.hpp"

// The lanes of a warp that hold one row of the output: four neighbours, or every fourth lane.
template <class K>
struct RowLanes {
  static constexpr u32 kCount = kCastsColumns<K> ? 8 : 4;

  KJ_FN static u32 place() { return kCastsColumns<K> ? threadIdx.x % 32 / 4 : threadIdx.x % 4; }
  KJ_FN static u32 lane_at(u32 place) {
    return kCastsColumns<K> ? 4 * place + threadIdx.x % 4 : threadIdx.x % 32 / 4 * 4 + place;
  }

  KJ_FN static float largest(float value) {
#pragma unroll
    for (u32 mask = 1; mask < kCount; mask *= 2)
      value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, kCastsColumns<K> ? 4 * mask : mask));
    return value;
  }
};

// With K::kSharesRuns a tile is narrower than the run of columns that has one scale, and its cluster spans
// the run. Each warp that stores then sends its rows' maxima to every block, and waits for all the others'.
// That wait keeps it within a tile of them, so two sets of slots are enough.
template <class K>
class RunMaxima {
 public:
  KJ_FN explicit RunMaxima(WgmmaShared<K>& shared) : slots(shared.maxima) {}

  // The largest amax of a row in the cluster, once for each tile. One lane of the warp sends each row's.
  KJ_FN float exchange(int row, float amax, bool sends) {
    static_assert(kTileColumns<K> * K::kClusterN == kScaledColumns && K::kClusterM == 1 && K::kSplit <= 4);
    const u32 barrier = shared_address(&slots.full[turn % 2]);
    const auto& of_row = slots.of[turn % 2][row];
    if (sends) {
#pragma unroll
      for (u32 rank = 0; rank < Cluster<K>::kBlocks; ++rank)
        send_to_peer(in_peer(shared_address(&of_row[source()]), rank), amax, in_peer(barrier, rank));
    }
    // Where K is split, this is the block's first warp that stores.
    if (threadIdx.x == 32 * Cluster<K>::part()) arrive_expecting(barrier, sizeof slots.of[0]);
    wait_barrier(barrier, turn / 2 % 2);
    ++turn;
#pragma unroll
    for (const float other : of_row) amax = fmaxf(amax, other);
    return amax;
  }

  // Of the warps that hold parts of one run.
  KJ_FN static bool is_first_source() { return !K::kSharesRuns || source() == 0; }

 private:
  using Slots = typename WgmmaShared<K>::Maxima;

  KJ_FN static u32 source() {
    constexpr u32 kWarps = greater<u32>(Slots::kSources / K::kClusterN, 1);
    return Cluster<K>::column() * kWarps + threadIdx.x / 32 % kWarps;
  }

  const Slots& slots;
  u32 turn = 0;
};
