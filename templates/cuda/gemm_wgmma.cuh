#pragma once

#include "cuda/gemm_wgmma_store.cuh"

// The Hopper GEMM: persistent and warp-specialized. A warp for each operand fills a ring of stages by TMA,
// and consumer warpgroups drain it with wgmma.
//
// A stage's `full` barrier completes when both tiles and their scales have landed. Its `empty` barrier
// completes when every warp that reads it has arrived, in all the blocks that a multicast writes to.
//
// A team of warpgroups shares a tile. Two teams take tiles in turn, so that one's epilogue hides behind the
// other's mainloop.

template <class K>
constexpr int kMulticastPeers = K::kClusterM * K::kClusterN;

// Scales for each row in the gemm layout come as one bulk copy, which is much faster than a copy for each.
// Only the launch tells whether they are aligned for it.
template <class K, class Side>
KJ_FN bool scales_come_in_bulk(const K& k) {
  if (!Side::kBlockScaled || Side::kScaleRows != 1) return false;
  const auto scales = Side::scales(k);
  return scales.stride[1] == 1 &&
         (u64(scales.data) / 4 | scales.shape[1] | scales.stride[0] | scales.stride[2]) % 4 == 0;
}

// Otherwise this many of the producer's lanes copy them, and each arrives when its own have landed.
template <class K, class Side>
KJ_FN u32 scale_lanes(const K& k) {
  return Side::kBlockScaled && !scales_come_in_bulk<K, Side>(k) ? lesser(StagedScales<K, Side>::kCount, 32)
                                                                : 0;
}

template <class K, class Side>
KJ_FN void produce(const K& k, WgmmaShared<K>& shared, StagedScales<K, Side>* scales) {
  constexpr int kSharers = Side::kIsB ? K::kClusterM : K::kClusterN;  // Each sends all of them a slice.
  const int slice = TileWalk<K>::rank() % kSharers * (Side::kTile / kSharers);
  const TensorMap& map = Side::kIsB ? k.b_map : k.a_map;
  if (Side::codes(k).shape[2] != 0) prefetch_map(map);
  // Constant weights stream in while the previous kernel finishes.
  if (!(Side::kIsB && K::kConstantWeights && K::kGroups == Groups::none)) wait_for_predecessor();

  Ring<K::kStages> ring;
  TileWalk<K> walk;
  for (Tile tile; walk.next(k, tile);) {
    const int batch = Side::codes(k).stride[0] == 0 ? 0 : tile.batch;
    const int first_scale = tile.first<Side>() - scales->shift(tile);
    const int scales_left = Side::scales(k).shape[1] - first_scale;
    const u32 bulk_bytes =
        scales_come_in_bulk<K, Side>(k) ? 4 * clamp<int>(scales_left, 0, sizeof scales->value / 4) : 0;
#pragma unroll 1
    for (int step = walk.first_step(k); step < walk.end_step(k); ++step, ring.advance()) {
      auto& stage = shared.stages[ring.stage];
      const u32 full = shared_address(&shared.full[ring.stage]);
      wait_barrier(shared_address(&shared.empty[ring.stage]),
                   ring.phase ^ 1);  // Passes at once on the first lap.
      if (elected()) {
        arrive_expecting(full, Side::kTile * kDepth + bulk_bytes);
        load_box<kSharers>(shared_address(kSame<Side, Left<K>> ? stage.left : stage.right) + slice * kDepth,
                           map, step * kDepth, tile.first<Side>() + slice, batch, full,
                           Side::kIsB && K::kWeightsReadOnce ? kEvictFirst : kEvictNormal);
        if (bulk_bytes != 0) {
          load_bytes(shared_address(&scales[ring.stage]), Side::scale(k, tile.batch, first_scale, step),
                     bulk_bytes, full);
        }
      }
      if (threadIdx.x % 32 < scale_lanes<K, Side>(k)) {
        scales[ring.stage].template fetch<32>(k, tile, step);
        arrive_after_copies(full);
      }
    }
    // On the last tile: the next kernel's weights then load just as ours run out.
    if (Tile next; K::kLateSuccessor && Side::kIsB && !TileWalk<K>(walk).next(k, next)) let_successor_start();
    if constexpr (K::kSplit > 1) {  // See reduce_and_store.
      cluster_sync();
      cluster_sync();
      fence_async_proxy();
    }
  }
  if constexpr (Side::kBlockScaled) asm volatile("cp.async.wait_all;" ::: "memory");
}

template <class K>
class Consumer {
 public:
  KJ_FN Consumer(const K& k, WgmmaShared<K>& shared, u32 warpgroup)
      : k(k),
        shared(shared),
        warpgroup(warpgroup),
        steps(TileWalk<K>::end_step(k) - TileWalk<K>::first_step(k)) {}

  KJ_FN void run() {
    wait_for_predecessor();
    TileWalk<K> walk;
    PanelStore<K> panels;
    u32 turn = 0;
    for (Tile tile; walk.next(k, tile); ++turn) {
      if (turn % K::kTeams != team()) {
        ring.skip(steps);
        continue;
      }
      const OuterTerms<K> terms(k, tile);
      // Strictly in turn: a team that ran a lap ahead would take an old phase for its own.
      if (K::kTeams > 1 && turn > 0) sync_threads(kTurnBarrier + team(), 256);
      Sums<K> sums;
      if constexpr (K::kPromote) {
        sum_with_promotion(tile, sums);
      } else {
        sum_in_tensor_cores(sums);
      }
      terms.apply(sums, shared.exchange[warpgroup]);

      if constexpr (K::kSplit > 1) {
        reduce_and_store(k, shared, tile, sums);
      } else {
#pragma unroll
        for (int slab = 0; slab < K::kSlabs; ++slab) {
          if constexpr (K::kPanels > 0) panels.store(k, shared, tile, sums, slab);
          if constexpr (K::kPanels == 0) store_slab(k, tile, sums, slab);
        }
      }
    }
    if constexpr (K::kPanels > 0) wait_for_stores<0>();
  }

 private:
  KJ_FN u32 team() const { return K::kTeams == 1 ? 0 : warpgroup; }

  KJ_FN void end_turn() const {
    if constexpr (K::kTeams > 1) signal_threads(kTurnBarrier + 1 - team(), 256);
  }

  KJ_FN void wait_for_stage() const { wait_barrier(shared_address(&shared.full[ring.stage]), ring.phase); }

  KJ_FN void release(u32 stage) const {
    const u32 empty = shared_address(&shared.empty[stage]), lane = threadIdx.x % 32;
    if (kMulticastPeers<K> == 1 && lane == 0) arrive(empty);
    if (kMulticastPeers<K> > 1 && lane < kMulticastPeers<K>) arrive_in_peer(empty, lane);
  }

  // One step of K for one slab, as four instructions of depth 32.
  KJ_FN void multiply(float (&into)[Sums<K>::kCount], int slab, bool add) const {
    const auto& stage = shared.stages[ring.stage];
    const u32 slab_offset = (warpgroup % K::kTeamWarpgroups * K::kSlabs + slab) * 64 * kDepth;
    const u64 left = tile_descriptor(shared_address(stage.left) + slab_offset);
    const u64 right = tile_descriptor(shared_address(stage.right));
#pragma unroll
    for (int i = 0; i < 4; ++i) K::mma(into, left + 2 * i, right + 2 * i, add || i > 0);
  }

  // One step stays in flight while the next is issued.
  KJ_FN void sum_in_tensor_cores(Sums<K>& sums) {
    u32 previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      wait_for_stage();
      begin_mma();
#pragma unroll
      for (int slab = 0; slab < K::kSlabs; ++slab) multiply(sums.value[slab], slab, step > 0);
      commit_mma();
      wait_for_mma<1>();
      if (step > 0) release(previous);
      previous = ring.stage;
    }
    end_turn();
    wait_for_mma<0>();
#pragma unroll
    for (auto& slab : sums.value) pin(slab);
    if (steps > 0) release(previous);
    if (steps == 0) sums.clear();
  }

  // The tensor cores idle while a warpgroup promotes, unless another one keeps them busy.
  KJ_FN void sum_with_promotion(const Tile& tile, Sums<K>& sums) {
    sums.clear();
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      wait_for_stage();
      const StepScales<K> scales(tile, shared.left_scales[ring.stage], shared.right_scales[ring.stage]);
#pragma unroll
      for (int slab = 0; slab < K::kSlabs; ++slab) {
        pin(partial);
        begin_mma();
        multiply(partial, slab, false);
        commit_mma();
        wait_for_mma<0>();
        pin(partial);
        if (slab == K::kSlabs - 1) release(ring.stage);
        scales.promote(sums, slab, partial);
      }
    }
    end_turn();
  }

  const K& k;
  WgmmaShared<K>& shared;
  const u32 warpgroup;
  const int steps;
  Ring<K::kStages> ring;
  float partial[Sums<K>::kCount];
};

template <class K>
KJ_FN void gemm_wgmma(const K& k) {
  auto& shared = shared_as<WgmmaShared<K>, K::kSharedBytes>();
  if (!K::kLateSuccessor) let_successor_start();
  if (threadIdx.x < K::kStages) {
    init_barrier(shared_address(&shared.full[threadIdx.x]),
                 2 + scale_lanes<K, Left<K>>(k) + scale_lanes<K, Right<K>>(k));
    init_barrier(shared_address(&shared.empty[threadIdx.x]), 4 * K::kTeamWarpgroups * kMulticastPeers<K>);
    publish_barriers();
  }
  __syncthreads();
  if constexpr (kMulticastPeers<K> > 1) cluster_sync();

  // Through a shuffle, so that the compiler knows it to be the same in all lanes.
  const u32 warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (warp >= 4 * shared.kWarpgroups) {
    if constexpr (K::kMoveRegisters) shrink_registers<40>();
    if (warp % 4 == 0) produce<K, Left<K>>(k, shared, shared.left_scales);
    if (warp % 4 == 1) produce<K, Right<K>>(k, shared, shared.right_scales);
  } else {
    if constexpr (K::kMoveRegisters) grow_registers<232>();
    Consumer<K>(k, shared, warp / 4).run();
    // No block leaves while a peer may still signal its barriers.
    if constexpr (kMulticastPeers<K> > 1) cluster_sync();
  }
}
