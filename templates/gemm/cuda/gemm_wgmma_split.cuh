#pragma once

#include "gemm/cuda/gemm_wgmma_shared.cuh"

// Adds up a tile whose K was split over blocks of the cluster. The blocks take turns to own a warp's sums.
// The same warp of every other block writes its own into the owner's inbox, and the owner adds them in a
// fixed order, so that the bits never vary.
//
// Each warp has one barrier. An owner's completes when its inbox is full; the others' when the owner has
// invited them to write. So whoever is signalled is waiting for it, and no block is addressed after it left.
template <class K>
class SplitSum {
 public:
  KJ_FN explicit SplitSum(WgmmaShared<K>& shared)
      : warp(warp_index()),
        barrier(shared_address(&shared.handshake[warp])),
        inbox(shared.inbox[warp / K::kSplit]) {}

  // Ahead of each tile.
  KJ_FN void invite() const {
    if (owner() != part()) return;
    if (lane() == 0) arrive_expecting(barrier, sizeof inbox);
    __syncwarp();
    if (lane() < K::kSplit && lane() != part()) arrive_in_peer(barrier, rank_of(lane()));
  }

  // Whether `sums` now holds the total, for this warp to store.
  KJ_FN bool gather(Sums<K>& sums) {
    wait_barrier(barrier, phase);
    phase ^= 1;
    if (owner() != part()) {
      const u32 slot = (part() + K::kSplit - 1 - owner()) % K::kSplit;
      const u32 to = in_peer(shared_address(&inbox[slot][0][lane()]), rank_of(owner()));
#pragma unroll
      for (int i = 0; i < kQuads; ++i)
        send_to_peer(to + i * sizeof inbox[0][0], quad(sums, i), in_peer(barrier, rank_of(owner())));
      return false;
    }
#pragma unroll(kQuads > 4 ? 1 : K::kSplit)
    for (const auto& parts : inbox) {
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        const float4 term = parts[i][lane()];
        float* sum = quad(sums, i);
        sum[0] += term.x, sum[1] += term.y, sum[2] += term.z, sum[3] += term.w;
      }
    }
    return true;
  }

 private:
  static constexpr int kQuads = WgmmaShared<K>::kQuads;

  KJ_FN static float* quad(Sums<K>& sums, int i) {
    return &sums.value[4 * i / sums.kCount][4 * i % sums.kCount];
  }
  KJ_FN static u32 lane() { return threadIdx.x % 32; }
  KJ_FN static u32 part() { return Cluster<K>::part(); }
  KJ_FN static u32 rank_of(u32 part) {
    return Cluster<K>::rank_of(Cluster<K>::row(), Cluster<K>::column(), part);
  }
  KJ_FN u32 owner() const { return warp % K::kSplit; }

  const u32 warp, barrier;
  const typename WgmmaShared<K>::Inbox& inbox;
  u32 phase = 0;
};
