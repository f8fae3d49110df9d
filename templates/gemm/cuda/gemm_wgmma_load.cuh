#pragma once

#include "gemm/cuda/gemm_wgmma_gather.cuh"
#include "gemm/cuda/gemm_wgmma_packed.cuh"
#include "gemm/cuda/gemm_wgmma_queue.cuh"

// Scales for each row in the gemm layout come as one bulk copy, which is much faster than a copy for each.
// Only the launch tells whether they are aligned for it. All parts must be, since a barrier's count of
// arrivals cannot change.
template <class K, class Side, u32 kWeightPart = 0>
KJ_FN bool scales_come_in_bulk(const K& k) {
  if (!Side::kBlockScaled || Side::kScaleRows != 1 || Side::kGated || Side::kExponents) return false;
  if constexpr (kWeightPart + 1 < Side::kWeightParts) {
    if (!scales_come_in_bulk<K, Side, kWeightPart + 1>(k)) return false;
  }
  const auto scales = Side::scales(k, kWeightPart);
  return scales.stride[1] == 1 &&
         (u64(scales.data) / 4 | scales.shape[1] | scales.stride[0] | scales.stride[2]) % 4 == 0;
}

// Otherwise this many of the producer's lanes copy them, and each arrives when its own have landed.
template <class K, class Side>
KJ_FN u32 scale_lanes(const K& k) {
  return Side::kBlockScaled && !scales_come_in_bulk<K, Side>(k) ? lesser(StagedScales<K, Side>::kCount, 32)
                                                                : 0;
}

// At a stage's `full` barrier.
template <class K, class Side>
KJ_FN u32 arrivals(const K& k) {
  return Side::kGathered ? 32 * K::kGatherWarps
                         : (Side::kIsB ? K::kWeightWarps : 1) + scale_lanes<K, Side>(k);
}

// An operand's last tile may have fewer rows than the others, and then a map whose box has just those. The
// rest of its stage keeps old data, whose sums are never stored.
template <class K, class Side>
constexpr bool kHasEdge = Side::kIsB ? K::kEdgeB : K::kEdgeA;

// The maps of b's further parts follow those of the first.
template <class K, class Side>
KJ_FN const TensorMap& map_of(const K& k, bool at_edge, [[maybe_unused]] u32 b_part) {
  if constexpr (Side::kIsB) {
    if constexpr (K::kEdgeB) return (at_edge ? &k.b_edge : &k.b_map)[b_part];
    return (&k.b_map)[b_part];
  } else {
    if constexpr (K::kEdgeA) return at_edge ? k.a_edge : k.a_map;
    return k.a_map;
  }
}

template <class K, class Side>
KJ_FN void prefetch_maps(const K& k, u32 b_part = 0) {
  if constexpr (!Side::kPacked && !Side::kGathered) {
    prefetch_map(map_of<K, Side>(k, false, b_part));
    if constexpr (kHasEdge<K, Side>) prefetch_map(map_of<K, Side>(k, true, b_part));
  }
}

// The warp that fills the stages with one operand and its block scales.
template <class K, class Side>
class Producer {
 public:
  KJ_FN Producer(const K& k, WgmmaShared<K>& shared, u32 share)
      : k(k), shared(shared), share(share), queue(k, shared), ring(shared.ring) {}

  KJ_FN void run() {
    wait_for_groups<K>();
    // With at most one block on each SM, a successor that started at once would crowd onto the places that
    // are left, and its loads would hold ours up.
    const bool signal_late = gridDim.x <= K::kPlannedSms;
    bool first = true;
    for (Tile tile; queue.next(tile); first = false) {
      // Constant weights stream in while the previous kernel finishes.
      if (first && !(Side::kIsB && K::kConstantWeights)) wait_for_predecessor();
      if (first && kSignals && !signal_late) let_successor_start(k);
      if (!Side::kIsB && share == 0) queue.ask_for_next();
      if constexpr (Side::kPacked) {
        load_packed(tile);
      } else if constexpr (Side::kGathered) {
        gather(tile);
      } else if (kWarps == 2 && share == 1) {
        load_up(tile);
      } else {
        load(tile);
      }
      if (first && kSignals && signal_late) let_successor_start(k);
    }
    // If no block has a tile, the successor must still come after the predecessor.
    if (K::kEarlyCounts && kSignals && first) wait_for_predecessor();
    if (Cluster<K>::kTiles > 1 && Side::kIsB) ring.wait_for_releases();
    if constexpr (Side::kBlockScaled || Side::kGathered) asm volatile("cp.async.wait_all;" ::: "memory");
  }

 private:
  using Place = Cluster<K>;
  using Scales = StagedScales<K, Side>;
  static constexpr int kMapRank = Side::kGated ? 5 : 3;
  // A warp cannot issue boxes of eight rows as fast as memory serves them. A second one then takes up's.
  static constexpr int kWarps = Side::kIsB ? K::kWeightWarps : 1;
  static_assert(kWarps == 1 || (Side::kPaired && K::kSwap && !Side::kPacked));
  // The tokens' producer always waits for the predecessor, and the successor must not start before that.
  static constexpr bool kSignals = !Side::kIsB;
  // The blocks that need the same tile of this operand take turns to load a step of it for all.
  static constexpr u32 kSharers = Side::kIsB ? K::kClusterM : K::kClusterN;

  KJ_FN static u32 sharers() {
    u32 mask = 0;
#pragma unroll
    for (u32 i = 0; i < kSharers; ++i)
      mask |= 1 << (Side::kIsB ? Place::rank_of(i, Place::column(), Place::part())
                               : Place::rank_of(Place::row(), i, Place::part()));
    return mask;
  }

  KJ_FN u32 stage_address(int strip = 0) const {
    auto& stage = ring.stage_of(shared.stages);
    return shared_address(kSame<Side, Left<K>> ? stage.left : stage.right) + strip * Side::kTile * kDepth;
  }

  KJ_FN static int column_of(int step, int strip) { return step * kDepth + strip * Side::kStripDepth; }

  // What a tile's steps have in common. The compiler would work it out again in each step.
  struct Source {
    int rows;  // That are loaded. A tile wholly past the end has none.
    const TensorMap& map;
    int row, batch;
    u64 policy;
  };

  KJ_FN Source source_of(const Tile& tile) const {
    const u32 b_part = tile.b_part_of<Side>(0);
    const int whole = Side::kIsB ? Side::kTile : tile.height;
    const int rest =
        Side::kGated ? tile.n_end - tile.n : Side::codes(k, b_part).shape[1] - tile.first<Side>();
    const int rows = rest <= 0 ? 0 : kHasEdge<K, Side> ? min(rest, whole) : whole;
    // A gated map counts rows in eights of the output.
    const int row = Side::kGated ? tile.n / 8 : tile.first<Side>();
    return {rows, map_of<K, Side>(k, rows < whole, b_part), row, batch_in(tile.batch, b_part), policy(tile)};
  }

  KJ_FN int batch_in(u32 batch, u32 b_part) const {
    return Side::codes(k, b_part).stride[0] == 0 ? 0 : batch;
  }

  // Where gate and up are a part each, boxes of the two take turns. A thread holds all the columns of a right
  // operand, so there one box of each will do. Of a left one it holds two rows that lie eight apart.
  KJ_FN void load_paired(const Tile& tile, int step, int strip, u32 full, int first) const {
    constexpr int kRows = K::kGateBeforeUp ? Side::kTile / 2 : 8;
#pragma unroll
    for (int i = first; i < Side::kTile / kRows; i += kWarps) {
      const Box rows{map_of<K, Side>(k, false, i % 2), column_of(step, strip), tile.n + i / 2 * kRows,
                     batch_in(tile.batch, i % 2)};
      load_box<3, (kSharers > 1)>(stage_address(strip) + i * kRows * kDepth, rows, full, sharers(),
                                  policy(tile));
    }
  }

  // A strip that lies past the end of K is zeros, and its bytes count like any others.
  KJ_FN void load_strips(const Tile& tile, const Source& source, int step, u32 full,
                         int first_box = 0) const {
    if (source.rows == 0 || u32(step) % kSharers != (Side::kIsB ? Place::row() : Place::column())) return;
#pragma unroll
    for (int strip = 0; strip < Side::kStrips; ++strip) {
      if constexpr (Side::kPaired) {
        load_paired(tile, step, strip, full, first_box);
      } else {
        const Box box{source.map, column_of(step, strip), source.row, source.batch};
        load_box<kMapRank, (kSharers > 1)>(stage_address(strip), box, full, sharers(), source.policy);
      }
    }
  }

  // Weights that only this cluster and its neighbour read should not push the tokens out of L2.
  KJ_FN static u64 policy(const Tile& tile) {
    const bool streams = K::kWeightsMayStream && tile.group_rows <= 2 * K::kTileM * K::kClusterM;
    return Side::kIsB && streams ? kEvictFirst : kEvictNormal;
  }

  KJ_FN void load_packed(const Tile& tile) {
    const auto [first, end] = Place::steps_of(k, tile.batch);
#pragma unroll 1
    for (int step = first; step < end; ++step, ring.advance()) {
      const u32 full = ring.full();
      ring.acquire();
      if (!elected()) continue;
      arrive_expecting(full, PackedRuns<K>::bytes(tile));
      PackedRuns<K>::load(k, tile, step, stage_address(), full, policy(tile));
    }
  }

  KJ_FN void load_up(const Tile& tile) {
    const Source source = source_of(tile);
    const auto [first, end] = Place::steps_of(k, tile.batch);
#pragma unroll 1
    for (int step = first; step < end; ++step, ring.advance()) {
      ring.acquire();
      if (!elected()) continue;
      arrive_expecting(ring.full(), source.rows * kDepth * Side::kStrips / kWarps);
      load_strips(tile, source, step, ring.full(), 1);
    }
  }

  KJ_FN void gather(const Tile& tile) {
    const GatheredRows<K> rows(k, tile, share);
    const auto [first, end] = Place::steps_of(k, tile.batch);
#pragma unroll 1
    for (int step = first; step < end; ++step, ring.advance()) {
      ring.acquire();
      rows.copy_codes(k, step, stage_address());
      if constexpr (Side::kBlockScaled)
        rows.copy_scales(k, tile, step, ring.stage_of(shared.template scales<Side>()));
      arrive_after_copies(ring.full());
    }
  }

  KJ_FN void load(const Tile& tile) {
    const Source source = source_of(tile);
    const u32 b_part = tile.b_part_of<Side>(0);
    const int first_scale = tile.first<Side>() - Scales::shift(tile);
    const int scales_left = Side::scales(k, b_part).shape[1] - first_scale;
    const u32 bulk_bytes =
        scales_come_in_bulk<K, Side>(k) ? 4 * clamp<int>(scales_left, 0, sizeof(Scales::value) / 4) : 0;
    const u32 bytes = source.rows * kDepth * Side::kStrips / kWarps + K::kParts * bulk_bytes;
    const auto [first, end] = Place::steps_of(k, tile.batch);
#pragma unroll 1
    for (int step = first; step < end; ++step, ring.advance()) {
      const u32 full = ring.full();
      auto& scales = ring.stage_of(shared.template scales<Side>());
      ring.acquire();
      if (elected()) {
        arrive_expecting(full, bytes);
        load_strips(tile, source, step, full);
#pragma unroll
        for (int part = 0; part < K::kParts && bulk_bytes != 0; ++part) {
          const auto* from = Side::scale(k, tile.batch, first_scale, step * K::kParts + part, b_part);
          load_bytes(shared_address(&scales[part]), from, bulk_bytes, full);
        }
      }
      if (threadIdx.x % 32 < scale_lanes<K, Side>(k)) {
        fetch_scales<32>(k, tile, step, scales);
        arrive_after_copies(full);
      }
      if (!Side::kIsB && Place::part() == 0) prefetch_inputs(k, tile, step, end);
    }
  }

  const K& k;
  WgmmaShared<K>& shared;
  const u32 share;  // 1 in an operand's second warp.
  TileQueue<K> queue;
  RingProducer<K::kStages> ring;
};
