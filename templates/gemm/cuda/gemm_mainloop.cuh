#pragma once

#include "gemm/cuda/gemm_wgmma_shared.cuh"

// What the main loops share. Each is a class with this constructor and a function `run(tile, steps, sums,
// hooks)`, which adds up one tile from the ring. It calls `hooks.issued()` once its last wgmma is under way.

template <class K>
class Mainloop {
 public:
  // Block scales and 4-bit weights go through registers.
  static constexpr bool kThreadsRead = Left<K>::kPacked || Left<K>::kBlockScaled || Right<K>::kBlockScaled;
  using Ring = RingConsumer<K::kStages, kThreadsRead ? Readers::threads : Readers::wgmma, Cluster<K>::kTiles>;
  using Stage = typename Ring::Stage;

  KJ_FN Mainloop(WgmmaShared<K>& shared, u32 warpgroup)
      : shared(shared), warpgroup(warpgroup), ring(shared.ring, Cluster<K>::part() * Cluster<K>::kTiles) {}

  // The last tile of a matrix or a group often leaves a warpgroup with no rows.
  KJ_FN static bool has_no_rows(const Tile& tile, int warpgroup) {
    constexpr bool kMayPass = K::kTeamWarpgroups > 1 && !K::kSwap && K::kSplit == 1 && !K::kSharesRuns;
    return kMayPass && tile.m + warpgroup * K::kMmaTiles * 64 >= tile.m_end;
  }

  // Such a warpgroup must still release the stages.
  KJ_FN void pass(int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      ring.wait();
      ring.release(ring.stage());
    }
  }

  // The other team's tile.
  KJ_FN void skip(int steps) { ring.skip(steps); }

 protected:
  static constexpr int kPiece = Right<K>::kTile / K::kPieces;

  // One part of a step for one piece of one MMA tile, as instructions of depth 32.
  KJ_FN void multiply(float* into, u32 descriptor, int part, int mma_tile, int piece, bool add) const {
    constexpr u32 kRow = kDepth / 16;
    descriptor += part * kRow / K::kParts;
    const int first_left = (warpgroup % K::kTeamWarpgroups * K::kMmaTiles + mma_tile) * 64;
    const u32 left = descriptor + first_left * kRow;
    const u32 right = descriptor + (Left<K>::kTile + piece * kPiece) * kRow;
#pragma unroll
    for (int i = 0; i < 4 / K::kParts; ++i)
      K::mma(into, tile_descriptor(left + 2 * i), tile_descriptor(right + 2 * i), add || i > 0);
  }

  WgmmaShared<K>& shared;
  const u32 warpgroup;
  Ring ring;
};

template <class K>
KJ_FN StepScales<K> scales_in(const WgmmaShared<K>& shared, typename Mainloop<K>::Stage stage,
                              const Tile& tile, int part) {
  if constexpr (Mainloop<K>::kThreadsRead) {
    return {tile, stage.of(shared.left_scales)[part], stage.of(shared.right_scales)[part]};
  } else {
    return {};
  }
}
