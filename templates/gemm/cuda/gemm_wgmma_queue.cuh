#pragma once

#include "base/cuda/counter.cuh"
#include "gemm/cuda/gemm_wgmma_shared.cuh"

// Hands out the tiles, so that a cluster that starts late, because other work held its SMs, leaves its share
// to the rest. A cluster's first tile is that of its own index. For each further one, its scheduler warp
// draws a ticket from the launch's counter, and posts it to every block. Without a counter, clusters step
// through the tiles by their number. A tile's bits do not depend on who computes it.
template <class K>
class TileQueue {
 public:
  KJ_FN TileQueue(const K& k, WgmmaShared<K>& shared) : k(k), shared(shared), order(k) {}

  // For each warp, with all of its lanes.
  KJ_FN bool next(Tile& tile) {
    if (turn > 0 && by_ticket()) {
      const u32 last = index;  // Tickets only grow, which tells a new one from what its slot held.
      while (index <= last) index = __shfl_sync(kAllLanes, load_posted(slot()), 0);
    } else if (turn > 0) {
      index += Cluster<K>::count();
    }
    ++turn;
    return order.find(k, index, tile);
  }

  // For one producer, as it begins a tile.
  KJ_FN void ask_for_next() const {
    if (has_scheduler()) signal_threads(kSchedulerBarrier, 64);
  }

  // The scheduler's whole job.
  KJ_FN void schedule() {
    if (!has_scheduler()) return;
    const u32 lane = threadIdx.x % 32;
    LaunchCounter<K::kCounterPairs> counter;
    if (lane == 0) counter.join(k.counters);
    __syncwarp();
    wait_for_groups<K>();
    for (Tile tile; next(tile);) {
      sync_threads(kSchedulerBarrier, 64);
      const u32 drawn = __shfl_sync(kAllLanes, lane == 0 ? counter.draw() : 0, 0);
      if (lane < Cluster<K>::kBlocks)
        post_word<(Cluster<K>::kBlocks > 1)>(slot(), lane, Cluster<K>::count() + drawn);
      __syncwarp();
    }
    if (lane == 0) counter.leave(Cluster<K>::count());
  }

 private:
  // Nothing but the ring of stages keeps a ticket from being overwritten before every warp has read it. So
  // the ring may hold four tiles at most.
  KJ_FN bool by_ticket() const {
    if constexpr (K::kDynamicSchedule) return k.counters != nullptr && 4 * Cluster<K>::steps(k) >= K::kStages;
    return false;
  }
  KJ_FN bool has_scheduler() const { return by_ticket() && Cluster<K>::rank() == 0; }
  KJ_FN u32 slot() const { return shared_address(&shared.tickets[turn % kTickets]); }

  const K& k;
  WgmmaShared<K>& shared;
  TileOrder<K> order;
  u32 turn = 0, index = Cluster<K>::index();
};
