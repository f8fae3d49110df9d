#pragma once

#include "gemm/cuda/gemm_mainloop_fast.cuh"
#include "gemm/cuda/gemm_mainloop_packed.cuh"
#include "gemm/cuda/gemm_mainloop_promoting.cuh"
#include "gemm/cuda/gemm_mainloop_wide.cuh"
#include "gemm/cuda/gemm_wgmma_cast.cuh"
#include "gemm/cuda/gemm_wgmma_load.cuh"
#include "gemm/cuda/gemm_wgmma_split.cuh"
#include "gemm/cuda/gemm_wgmma_store.cuh"

// The Hopper GEMM: persistent and warp-specialized. A warp for each operand fills a ring of stages by TMA,
// or gathers it, and consumer warpgroups drain it with wgmma.
//
// A team of warpgroups shares a tile. Two teams take tiles in turn, so that one's epilogue hides behind the
// other's main loop.

template <class K>
class Consumer {
 public:
  KJ_FN Consumer(const K& k, WgmmaShared<K>& shared, u32 warpgroup)
      : k(k),
        shared(shared),
        warpgroup(warpgroup),
        steps(Cluster<K>::steps(k)),
        loop(shared, warpgroup),
        panels(k, shared) {}

  KJ_FN void run() {
    wait_for_groups<K>();
    TileQueue<K> queue(k, shared);
    SplitSum<K> split(shared);
    RunMaxima<K> maxima(shared);
    u32 turn = 0;
    for (Tile tile; queue.next(tile); ++turn) {
      if constexpr (K::kDividesK) {
        const auto [first, end] = Cluster<K>::steps_of(k, tile.batch);
        steps = end - first;
      }
      if (turn % K::kTeams != team()) {
        loop.skip(steps);
        continue;
      }
      if constexpr (K::kSplit > 1) split.invite();
      if (turn < K::kTeams) wait_for_predecessor();
      if (loop.has_no_rows(tile, warpgroup)) {
        loop.pass(steps);
        continue;
      }
      const OuterTerms<K> terms(k, tile);
      Sums<K> sums;
      if constexpr (K::kHoldsEarly) load_held_input(k, tile, sums);
      // Strictly in turn: a team that ran a lap ahead would take an old phase for its own.
      if (K::kTeams > 1 && turn > 0) sync_threads(kTurnBarrier + team(), 256);
      loop.run(tile, steps, sums, Hooks{*this, tile, terms, sums});
      if constexpr (K::kGateBeforeUp) sums.alternate();
      terms.apply(sums, shared.exchange[warpgroup]);
      arrange_held_input(sums);
      if constexpr (K::kSplit > 1) {
        if (!split.gather(sums)) continue;
      }
      evaluate_long_expression(k, tile, sums);
      if constexpr (K::kQuantizes) {
        store_quantized(k, tile, sums, shared, maxima);
      } else if constexpr (K::kPanels > 0) {
        panels.store(tile, sums);
      } else {
#pragma unroll
        for (int mma_tile = 0; mma_tile < K::kMmaTiles; ++mma_tile) store_mma_tile(k, tile, sums, mma_tile);
      }
    }
    if constexpr (K::kDeferStore) panels.send_deferred();
    if constexpr (K::kPanels > 0) wait_for_stores();
  }

 private:
  using PlainLoop = Select<K::kFastAccum, FastMainloop<K>, PromotingMainloop<K>>;
  using Loop = Select<Mainloop<K>::kWidensToPairs, WideMainloop<K>,
                      Select<Left<K>::kPacked, PackedMainloop<K>, PlainLoop>>;

  struct Hooks {
    Consumer& consumer;
    const Tile& tile;
    const OuterTerms<K>& terms;
    Sums<K>& sums;

    KJ_FN void halfway() const { consumer.panels.send_deferred(); }
    KJ_FN void issued() const {
      if constexpr (!K::kHoldsEarly) load_held_input(consumer.k, tile, sums);
      if constexpr (K::kTeams > 1) signal_threads(kTurnBarrier + 1 - consumer.team(), 256);
      terms.share(consumer.shared.exchange[consumer.warpgroup]);
    }
  };

  KJ_FN u32 team() const { return K::kTeams == 1 ? 0 : warpgroup; }

  const K& k;
  WgmmaShared<K>& shared;
  const u32 warpgroup;
  int steps;
  Loop loop;
  PanelStore<K> panels;
};

template <class K>
KJ_FN void gemm_wgmma(const K& k) {
  auto& shared = shared_as<WgmmaShared<K>, K::kSharedBytes>();
  constexpr bool kMulticast = Cluster<K>::kTiles > 1, kSplitAlone = K::kSplit > 1 && !kMulticast;
  const u32 warp = warp_index();
  if (warp == K::kThreads / 32 - 1 && elected()) {
    if (k.a().shape[2] != 0) prefetch_maps<K, Factor<K, true>>(k), prefetch_maps<K, Factor<K, false>>(k);
    if constexpr (K::kPanels > 0) prefetch_map(k.out_map);
    if constexpr (K::kPanels > 0 && K::kSpareEights > 0) prefetch_map(k.out_last);
  }
  // A warp's lanes would do this one after the other, so the warps divide it.
  if (elected()) {
    if constexpr (K::kWeightParts > 1) {
      if (warp < K::kWeightParts - 1 && k.a().shape[2] != 0) prefetch_maps<K, Factor<K, true>>(k, warp + 1);
    }
#pragma unroll
    for (u32 first = 0; first < K::kStages; first += K::kThreads / 32) {
      if (first + warp >= K::kStages) break;
      shared.ring.init(first + warp, arrivals<K, Left<K>>(k) + arrivals<K, Right<K>>(k),
                       4 * K::kTeamWarpgroups * Cluster<K>::kTiles);
    }
    if (K::kSplit > 1 && warp < 4 * shared.kWarpgroups)
      init_barrier(shared_address(&shared.handshake[warp]), 1);
    if (K::kSharesRuns && warp < 2) init_barrier(shared_address(&shared.maxima.full[warp]), 1);
  }
  if (K::kDynamicSchedule && threadIdx.x < kTickets) shared.tickets[threadIdx.x] = 0;
  publish_barriers();
  __syncthreads();
  // A block's barriers must exist before a peer signals them. In a split only consumers do.
  if constexpr (Cluster<K>::kBlocks > 1) cluster_arrive();
  if constexpr (kMulticast) cluster_wait();

  if (warp >= 4 * shared.kWarpgroups) {
    if constexpr (K::kMovedRegisters > 0) shrink_registers<K::kKeptRegisters>();
    // The left operand, the right one, or scheduling. A fourth warp may help with one operand.
    static_assert(!K::kGathers || K::kWeightWarps == 1, "it would take the tokens' job");
    const bool helps = (K::kGatherWarps == 2 || K::kWeightWarps == 2) && warp % 4 == 3;
    const u32 job = helps ? K::kGathers && K::kSwap : warp % 4;
    if (job == 0) Producer<K, Left<K>>(k, shared, helps).run();
    if (job == 1) Producer<K, Right<K>>(k, shared, helps).run();
    if constexpr (K::kDynamicSchedule) {
      if (job == 2) TileQueue<K>(k, shared).schedule();
    }
    if constexpr (kSplitAlone) cluster_wait();
  } else {
    if constexpr (K::kMovedRegisters > 0) grow_registers<K::kMovedRegisters>();
    if constexpr (kSplitAlone) cluster_wait();
    Consumer<K>(k, shared, warp / 4).run();
  }
}
