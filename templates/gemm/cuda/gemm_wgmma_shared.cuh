#pragma once

#include "base/cuda/ring.cuh"
#include "gemm/cuda/gemm_epilogue.cuh"

constexpr u32 kTickets = 8;  // See gemm_wgmma_queue.cuh.

// A swapped tile with few tokens casts to FP8 what each warp holds: some columns of all rows. With
// K::kTransposes, a wide one first deals out whole rows through shared memory.
template <class K>
constexpr bool kCastsColumns = K::kSwap && !K::kTransposes;

// The shared memory of gemm_wgmma. GemmTile::shared_bytes (compiler/ops/gemm/tile.cpp) mirrors its size.
template <class K>
struct WgmmaShared {
  static constexpr int kWarpgroups = K::kTeams * K::kTeamWarpgroups;  // Of consumers.
  static constexpr int kPanelBytes = K::kPanelRows * K::kPanelColumns * sizeof(typename K::Out);
  // A warp's sums from each of the other blocks that split K; see gemm_wgmma_split.cuh.
  static constexpr int kQuads = K::kMmaTiles * Sums<K>::kCount / 4;
  using Inbox = float4[greater(K::kSplit - 1, 1)][K::kSplit > 1 ? kQuads : 1][K::kSplit > 1 ? 32 : 1];
  // A row's maxima from each block of the cluster, or from each warp; see gemm_wgmma_maxima.cuh.
  struct Maxima {
    static constexpr u32 kSources =
        K::kSharesRuns ? K::kClusterN * (kCastsColumns<K> ? 4 * kWarpgroups : 1) : 1;
    u64 full[K::kSharesRuns ? 2 : 1];
    float of[2][K::kSharesRuns ? K::kTileM : 1][kSources];
  };
  // The results as they lie in the output. The padding spreads a column over the banks.
  struct Transposed {
    Maxima maxima;
    alignas(16) u16 rows[K::kTileM][kTileColumns<K> + 8];
  };

  struct {
    u8 left[K::kLeftBytes], right[Right<K>::kStrips * Right<K>::kTile * kDepth];
  } stages[K::kStages];
  union {
    u8 panels[greater(kWarpgroups * 4 / K::kPanelWarps * K::kPanels * kPanelBytes, 16)];
    Maxima maxima;
    Select<K::kTransposes, Transposed, u8> transposed;
  };
  Inbox inbox[K::kSplit > 1 ? ceil_div(4 * kWarpgroups, K::kSplit) : 1];
  StageOfScales<K, Left<K>> left_scales[K::kStages];
  StageOfScales<K, Right<K>> right_scales[K::kStages];
  typename OuterTerms<K>::Exchange exchange[kWarpgroups];
  RingBarriers<K::kStages> ring;
  union {
    u64 handshake[4 * kWarpgroups];  // If K is split.
    u32 tickets[kTickets];           // If it is not.
  };

  template <class Side>
  KJ_FN auto& scales() {
    if constexpr (kSame<Side, Left<K>>) {
      return left_scales;
    } else {
      return right_scales;
    }
  }
};

// A warp finds its first tile before it waits for the previous kernel, unless that takes the groups' counts
// and that kernel may be writing them.
template <class K>
KJ_FN void wait_for_groups() {
  if ((K::kGroups != Groups::none && !K::kEarlyCounts) || K::kDividesK) wait_for_predecessor();
}

// Named barriers, after those of sync_warpgroup. Each warpgroup has one from kTurnBarrier on.
constexpr u32 kSchedulerBarrier = 4, kTurnBarrier = 5, kTransposeBarrier = 8;
