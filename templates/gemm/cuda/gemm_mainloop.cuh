#pragma once

#include "gemm/cuda/gemm_wgmma_shared.cuh"

// What the main loops share. Each is a class with this constructor and a function `run(tile, steps, sums,
// hooks)`, which adds up one tile from the ring. It calls `hooks.issued()` once its last wgmma is under way.

// From an operand's descriptor for the first instruction of a step to that for instruction i.
template <class Side>
KJ_FN constexpr u32 descriptor_offset(int i) {
  return (i / 4 * Side::kTile * kDepth + i % 4 * 32) / 16;
}

// With K::kTakesTurns, a team's warpgroups issue their products in a fixed order. Left alone, they interleave
// them and finish together, and the tensor cores then idle while all of them widen and promote.
template <class K>
struct Turns {
  static_assert(!K::kTakesTurns || (K::kTeams == 1 && K::kSwap), "each warpgroup must take every turn");

  KJ_FN static void begin(u32 warpgroup) {
    if (warpgroup == K::kTeamWarpgroups - 1) pass(warpgroup);
  }
  KJ_FN static void take(u32 warpgroup) {
    if constexpr (K::kTakesTurns) sync_threads(kTurnBarrier + warpgroup, 256);
  }
  KJ_FN static void pass(u32 warpgroup) {
    if constexpr (K::kTakesTurns) signal_threads(kTurnBarrier + (warpgroup + 1) % K::kTeamWarpgroups, 256);
  }
};

template <class K>
class Mainloop {
 public:
  // Block scales go through registers, and so do weights that are narrower than the tokens.
  static constexpr bool kWidensToPairs = Left<K>::kStrips < Right<K>::kStrips;
  static constexpr bool kThreadsRead =
      Left<K>::kPacked || kWidensToPairs || Left<K>::kBlockScaled || Right<K>::kBlockScaled;
  using Ring = RingConsumer<K::kStages, kThreadsRead ? Readers::threads : Readers::wgmma, Cluster<K>::kTiles>;
  using Stage = typename Ring::Stage;

  KJ_FN Mainloop(WgmmaShared<K>& shared, u32 warpgroup)
      : shared(shared), warpgroup(warpgroup), ring(shared.ring, Cluster<K>::part() * Cluster<K>::kTiles) {
    Turns<K>::begin(warpgroup);
  }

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

  // Issues and commits one part of a step for one piece of kTiles MMA tiles, from `mma_tile` on. Each
  // instruction takes 32 bytes of each row, and leaves out the right operand's last kSpared eights of rows.
  template <int kTiles, int kSpared = 0>
  KJ_FN void multiply(float* into, u32 descriptor, int part, int mma_tile, int piece, bool add) const {
    constexpr int kRow = kDepth / 16, kCount = Left<K>::kStrips * 4 / K::kParts;
    descriptor += part * kRow / K::kParts;
    const u32 left = descriptor + (warpgroup % K::kTeamWarpgroups * K::kMmaTiles + mma_tile) * 64 * kRow;
    const u32 right = descriptor + (Left<K>::kStrips * Left<K>::kTile + piece * kPiece) * kRow;
    u64 lefts[kTiles * kCount], rights[kCount];
#pragma unroll
    for (int i = 0; i < kTiles * kCount; ++i) {
      lefts[i] = tile_descriptor(left + i / kCount * 64 * kRow + descriptor_offset<Left<K>>(i % kCount));
      if (i < kCount) rights[i] = tile_descriptor(right + descriptor_offset<Right<K>>(i));
    }
    begin_mma();
    K::template mma_group<kSpared>(into, lefts, rights, add);
    commit_mma();
  }

  WgmmaShared<K>& shared;
  const u32 warpgroup;
  Ring ring;
};

template <class K>
KJ_FN StepScales<K> scales_in(const WgmmaShared<K>& shared, typename Mainloop<K>::Stage stage,
                              const Tile& tile, int part) {
  if constexpr (Mainloop<K>::kThreadsRead) {
    return {tile, stage.of(shared.left_scales), stage.of(shared.right_scales), part};
  } else {
    return {};
  }
}
