#pragma once

#include "gemm/cuda/gemm_wgmma_cast.cuh"
#include "gemm/cuda/gemm_wgmma_load.cuh"
#include "gemm/cuda/gemm_wgmma_split.cuh"
#include "gemm/cuda/gemm_wgmma_store.cuh"

// The Hopper GEMM: persistent and warp-specialized. A warp for each operand fills a ring of stages by TMA,
// or gathers it, and consumer warpgroups drain it with wgmma.
//
// A stage's `full` barrier completes when both tiles and their scales have landed. Its `empty` barrier
// completes when every warp that reads it has arrived, in all the blocks that a multicast writes to.
//
// A team of warpgroups shares a tile. Two teams take tiles in turn, so that one's epilogue hides behind the
// other's mainloop. Within a team, the first warpgroup can take the tile's last K::kLeadSteps ahead of the
// second, which hides part of each one's epilogue in the same way.

template <class K>
class Consumer {
 public:
  KJ_FN Consumer(const K& k, WgmmaShared<K>& shared, u32 warpgroup)
      : k(k), shared(shared), warpgroup(warpgroup), steps(Cluster<K>::steps(k)), panels(k, shared) {}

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
        ring.skip(steps);
        continue;
      }
      if constexpr (K::kSplit > 1) split.invite();
      if (turn < K::kTeams) wait_for_predecessor();
      if (passes(tile, warpgroup)) {
        pass();
        continue;
      }
      const OuterTerms<K> terms(k, tile);
      Sums<K> sums;
      if constexpr (K::kHoldsEarly) load_held_input(k, tile, sums);
      // Strictly in turn: a team that ran a lap ahead would take an old phase for its own.
      if (K::kTeams > 1 && turn > 0) sync_threads(kTurnBarrier + team(), 256);
      if constexpr (Left<K>::kPacked) {
        sum_packed(tile, terms, sums);
      } else if constexpr (K::kFastAccum) {
        sum_in_tensor_cores(tile, terms, sums);
      } else {
        sum_with_promotion(tile, terms, sums);
      }
      terms.apply(sums, shared.exchange[warpgroup]);
      arrange_held_input(sums);
      if constexpr (K::kSplit > 1) {
        if (!split.gather(sums)) continue;
      }
      if constexpr (K::kQuantizes) {
        store_quantized(k, tile, sums, maxima);
      } else if constexpr (K::kPanels > 0) {
        panels.store(tile, sums);
      } else {
#pragma unroll
        for (int slab = 0; slab < K::kSlabs; ++slab) store_slab(k, tile, sums, slab);
      }
    }
    if constexpr (K::kDeferStore) panels.send_deferred();
    if constexpr (K::kPanels > 0) wait_for_stores();
  }

 private:
  static constexpr int kPiece = Right<K>::kTile / K::kPieces;

  KJ_FN u32 team() const { return K::kTeams == 1 ? 0 : warpgroup; }

  // Once a tile's last wgmma has been issued.
  KJ_FN void end_turn(const Tile& tile, const OuterTerms<K>& terms, Sums<K>& sums) const {
    if constexpr (!K::kHoldsEarly) load_held_input(k, tile, sums);
    if constexpr (K::kTeams > 1) signal_threads(kTurnBarrier + 1 - team(), 256);
    terms.share(shared.exchange[warpgroup]);
  }

  KJ_FN u32 full_barrier() const { return shared_address(&shared.full[ring.stage]); }

  KJ_FN void release(u32 stage) const {
    const u32 empty = shared_address(&shared.empty[stage]), lane = threadIdx.x % 32;
    constexpr u32 kPeers = Cluster<K>::kTiles;
    if (kPeers == 1 && lane == 0) arrive(empty);
    if (kPeers > 1 && lane < kPeers) arrive_in_peer(empty, Cluster<K>::part() * kPeers + lane);
  }

  KJ_FN u32 stage_descriptor() const {
    return descriptor_address(shared_address(shared.stages)) + ring.stage * u32(sizeof shared.stages[0] / 16);
  }

  KJ_FN int first_left(int slab) const { return (warpgroup % K::kTeamWarpgroups * K::kSlabs + slab) * 64; }

  // One part of a step for one piece of one slab, as instructions of depth 32.
  KJ_FN void multiply(float* into, u32 stage, int part, int slab, int piece, bool add) const {
    constexpr u32 kRow = kDepth / 16;
    stage += part * kRow / K::kParts;
    const u32 left = stage + first_left(slab) * kRow;
    const u32 right = stage + (Left<K>::kTile + piece * kPiece) * kRow;
#pragma unroll
    for (int i = 0; i < 4 / K::kParts; ++i)
      K::mma(into, tile_descriptor(left + 2 * i), tile_descriptor(right + 2 * i), add || i > 0);
  }

  // The last tile of a matrix or a group often leaves a warpgroup with no rows.
  KJ_FN static bool passes(const Tile& tile, int warpgroup) {
    constexpr bool kMayPass = K::kTeamWarpgroups > 1 && !K::kSwap && K::kSplit == 1 && !K::kSharesRuns;
    return kMayPass && tile.m + warpgroup * K::kSlabs * 64 >= tile.m_end;
  }

  KJ_FN void pass() {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      wait_barrier(full_barrier(), ring.phase);
      release(ring.stage);
    }
  }

  // One step stays in flight while the next is issued. For a lead, the ring is shorter than a tile: so the
  // first warpgroup cannot signal twice before the second has waited.
  KJ_FN void sum_in_tensor_cores(const Tile& tile, const OuterTerms<K>& terms, Sums<K>& sums) {
    sums.clear();  // Or the ptxas of CUDA 12.8 serializes the instructions.
#pragma unroll
    for (auto& slab : sums.value) pin(slab);
    const bool staggers = K::kLeadSteps > 0 && !passes(tile, 1);
    const int yield_step = staggers && warpgroup == 1 ? steps - K::kLeadSteps : -1;
    u32 previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      const bool yields = K::kLeadSteps > 0 && step == yield_step;
      if (yields) {
        wait_for_mma<0>();
        release(previous);
        sync_threads(kTurnBarrier, 256);
      }
      wait_barrier(full_barrier(), ring.phase);
      begin_mma();
#pragma unroll
      for (int slab = 0; slab < K::kSlabs; ++slab)
        multiply(sums.value[slab], stage_descriptor(), 0, slab, 0, step > 0);
      commit_mma();
      wait_for_mma<1>();
      if (step > 0 && !yields) release(previous);
      previous = ring.stage;
      if constexpr (K::kDeferStore) {
        if (step == steps / 2) panels.send_deferred();
      }
    }
    if (staggers && warpgroup == 0) signal_threads(kTurnBarrier, 256);
    end_turn(tile, terms, sums);
    wait_for_mma<0>();
#pragma unroll
    for (auto& slab : sums.value) pin(slab);
    if (steps > 0) release(previous);
  }

  KJ_FN void sum_packed(const Tile& tile, const OuterTerms<K>& terms, Sums<K>& sums) {
    sums.clear();
    PackedProduct<K> product(tile);
    const auto read = [&] {
      wait_barrier(full_barrier(), ring.phase);
      product.read(shared.stages[ring.stage].left);
    };
    if (steps > 0) read();
#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      const u32 stage = ring.stage;
      ring.advance();
      product.add_step(sums, shared, stage, [&] {
        if (left > 1) read();
      });
      release(stage);
    }
    end_turn(tile, terms, sums);
  }

  KJ_FN void sum_with_promotion(const Tile& tile, const OuterTerms<K>& terms, Sums<K>& sums) {
    sums.clear();
    bool landed = false;
    u32 descriptor = stage_descriptor();
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      if (__builtin_expect(!landed, 0)) wait_barrier(full_barrier(), ring.phase);
#pragma unroll
      for (int part = 0; part < K::kParts; ++part) sum_part(tile, sums, part, descriptor, landed);
    }
    end_turn(tile, terms, sums);
  }

  // A part is summed in units of one piece of one slab. The tensor cores idle while a warpgroup promotes a
  // unit, unless they have another's to run, or its own next one in a second set of partials. No unit stays
  // in flight round the loop: ptxas would serialize them all. Under a step's last unit, the next is prepared.
  KJ_FN void sum_part(const Tile& tile, Sums<K>& sums, int part, u32& descriptor, bool& landed) {
    constexpr int kUnits = K::kSlabs * K::kPieces, kSets = K::kPartialSets;
    const u32 stage = ring.stage;
    const int last = part == K::kParts - 1 ? kUnits - 1 : -1;
    // First: once wgmma runs, it keeps shared memory so busy that these reads would return late.
    const StepScales<K> scales(tile, shared.left_scales[stage][part], shared.right_scales[stage][part]);
    asm volatile("" ::: "memory");
    const auto start = [&](int unit) {
      pin(partials[unit % kSets]);
      begin_mma();
      multiply(partials[unit % kSets], descriptor, part, unit / K::kPieces, unit % K::kPieces, false);
      commit_mma();
      if (unit != last) return;
      ring.advance();
      landed = has_completed(full_barrier(), ring.phase);
      descriptor = stage_descriptor();
      asm volatile("" : "+r"(descriptor));  // Or it is worked out only at the top of the loop.
    };
#pragma unroll
    for (int unit = 0; unit < kSets; ++unit) start(unit);
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      unit + 1 < kUnits ? wait_for_mma<kSets - 1>() : wait_for_mma<0>();
      pin(partials[unit % kSets]);
      if (unit == last) release(stage);
      scales.promote(sums, unit / K::kPieces, partials[unit % kSets], unit % K::kPieces * kPiece / 2);
      if (unit + kSets < kUnits) start(unit + kSets);
    }
  }

  const K& k;
  WgmmaShared<K>& shared;
  const u32 warpgroup;
  int steps;
  Ring<K::kStages> ring;
  PanelStore<K> panels;
  float partials[K::kPartialSets][kPiece / 2];
};

template <class K>
KJ_FN void gemm_wgmma(const K& k) {
  auto& shared = shared_as<WgmmaShared<K>, K::kSharedBytes>();
  constexpr bool kMulticast = Cluster<K>::kTiles > 1, kSplitAlone = K::kSplit > 1 && !kMulticast;
  const u32 warp = warp_index();
  if (warp == K::kThreads / 32 - 1 && elected()) {
    if (k.a().shape[2] != 0) prefetch_maps<K, Factor<K, true>>(k), prefetch_maps<K, Factor<K, false>>(k);
    if constexpr (K::kPanels > 0) prefetch_map(k.out_map);
  }
  // A warp's lanes would do this one after the other, so the warps divide it.
  if (elected()) {
#pragma unroll
    for (u32 first = 0; first < K::kStages; first += K::kThreads / 32) {
      if (first + warp >= K::kStages) break;
      init_barrier(shared_address(&shared.full[first + warp]),
                   arrivals<K, Left<K>>(k) + arrivals<K, Right<K>>(k));
      init_barrier(shared_address(&shared.empty[first + warp]), 4 * K::kTeamWarpgroups * Cluster<K>::kTiles);
    }
    if (K::kSplit > 1 && warp < 4 * shared.kWarpgroups)
      init_barrier(shared_address(&shared.handshake[warp]), 1);
    if (K::kSharesRuns && warp < 2) init_barrier(shared_address(&shared.maxima.full[warp]), 1);
  }
  if (K::kDeals && threadIdx.x < kTickets) shared.tickets[threadIdx.x] = 0;
  publish_barriers();
  __syncthreads();
  // A block's barriers must exist before a peer signals them. In a split only consumers do.
  if constexpr (Cluster<K>::kBlocks > 1) cluster_arrive();
  if constexpr (kMulticast) cluster_wait();

  if (warp >= 4 * shared.kWarpgroups) {
    if constexpr (K::kMoveRegisters) shrink_registers<40>();
    // The left operand, the right one, or dealing. A fourth warp may help with the tokens.
    const bool helps = K::kGatherWarps == 2 && warp % 4 == 3;
    const u32 job = helps ? K::kSwap : warp % 4;
    if (job == 0) Producer<K, Left<K>>(k, shared, helps).run();
    if (job == 1) Producer<K, Right<K>>(k, shared, helps).run();
    if constexpr (K::kDeals) {
      if (job == 2) TileQueue<K>(k, shared).deal();
    }
    if constexpr (kSplitAlone) cluster_wait();
  } else {
    if constexpr (K::kMoveRegisters) grow_registers<232>();
    if constexpr (kSplitAlone) cluster_wait();
    Consumer<K>(k, shared, warp / 4).run();
  }
}
