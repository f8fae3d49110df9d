#pragma once

#include "cuda/gemm_epilogue.cuh"
#include "cuda/hopper.cuh"

// The shared memory of gemm_wgmma. GemmTile::shared_bytes (compiler/gemm/tile.cpp) mirrors its size.
template <class K>
struct WgmmaShared {
  static constexpr int kWarpgroups = K::kTeams * K::kTeamWarpgroups;  // Of consumers.
  static constexpr int kPanelBytes = 16 * K::kPanel * 2;
  // A warp's sums from each of the other blocks that split K; see gemm_wgmma_split.cuh.
  static constexpr int kQuads = K::kSlabs * Sums<K>::kCount / 4;
  using Inbox = float4[greater(K::kSplit - 1, 1)][K::kSplit > 1 ? kQuads : 1][K::kSplit > 1 ? 32 : 1];

  struct {
    u8 left[Left<K>::kTile * kDepth], right[Right<K>::kTile * kDepth];
  } stages[K::kStages];
  u8 panels[greater(kWarpgroups * 4 * K::kPanels * kPanelBytes, 16)];
  Inbox inbox[K::kSplit > 1 ? ceil_div(4 * kWarpgroups, K::kSplit) : 1];
  StagedScales<K, Left<K>> left_scales[K::kStages];
  StagedScales<K, Right<K>> right_scales[K::kStages];
  typename OuterTerms<K>::Exchange exchange[kWarpgroups];
  u64 full[K::kStages], empty[K::kStages], handshake[4 * kWarpgroups];
};

// A position in the ring of stages. Producers and consumers each keep one, across tiles.
template <int kStages>
struct Ring {
  u32 stage = 0, phase = 0;

  KJ_FN void advance() {
    if (++stage == kStages) stage = 0, phase ^= 1;
  }
  KJ_FN void skip(u32 steps) {
    phase ^= (stage + steps) / kStages % 2;
    stage = (stage + steps) % kStages;
  }
};

// A warp finds its first tile before it waits for the previous kernel, unless that takes the groups' counts.
template <class K>
KJ_FN void wait_for_groups() {
  if (K::kGroups != Groups::none) wait_for_predecessor();
}

// Named barriers, after those that OuterTerms takes for each warpgroup.
constexpr u32 kTurnBarrier = 4;
