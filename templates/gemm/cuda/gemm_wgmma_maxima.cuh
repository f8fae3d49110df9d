#pragma once

#include "gemm/cuda/gemm_wgmma_shared.cuh"

// The lanes of a warp that hold one row of the output: four neighbours, or swapped every fourth lane.
template <class K>
struct RowLanes {
  static constexpr u32 kCount = K::kSwap ? 8 : 4;

  KJ_FN static u32 place() { return K::kSwap ? threadIdx.x % 32 / 4 : threadIdx.x % 4; }

  KJ_FN static float largest(float value) {
#pragma unroll
    for (u32 mask = 1; mask < kCount; mask *= 2)
      value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, K::kSwap ? 4 * mask : mask));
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

  KJ_FN void send(int row, float amax) const {
    const u32 source = Cluster<K>::column() * kWarps + threadIdx.x / 32 % kWarps;
    const u32 slot = shared_address(&slots.of[turn % 2][row][source]);
    amax = Lanes::largest(amax);
#pragma unroll
    for (u32 first = 0; first < Cluster<K>::kBlocks; first += Lanes::kCount) {
      const u32 rank = first + Lanes::place();
      if (rank < Cluster<K>::kBlocks) send_to_peer(in_peer(slot, rank), amax, in_peer(barrier(), rank));
    }
  }

  // After a tile's last send.
  KJ_FN void wait() {
    // Where K is split, this is the block's first warp that stores.
    if (threadIdx.x == 32 * Cluster<K>::part()) arrive_expecting(barrier(), sizeof slots.of[0]);
    wait_barrier(barrier(), turn / 2 % 2);
    ++turn;
  }

  KJ_FN float of(int row) const {
    float amax = 0;
#pragma unroll
    for (u32 first = 0; first < kSources; first += Lanes::kCount)
      amax = fmaxf(amax, slots.of[(turn - 1) % 2][row][(first + Lanes::place()) % kSources]);
    return Lanes::largest(amax);
  }

 private:
  using Lanes = RowLanes<K>;
  using Slots = typename WgmmaShared<K>::Maxima;
  static constexpr u32 kSources = Slots::kSources, kWarps = kSources / K::kClusterN;

  KJ_FN u32 barrier() const { return shared_address(&slots.full[turn % 2]); }

  const Slots& slots;
  u32 turn = 0;
};
