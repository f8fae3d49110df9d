#pragma once

#include "cuda/gemm_wgmma_shared.cuh"

// The producers of gemm_wgmma: one warp for each operand.

// Scales for each row in the gemm layout come as one bulk copy, which is much faster than a copy for each.
// Only the launch tells whether they are aligned for it.
template <class K, class Side>
KJ_FN bool scales_come_in_bulk(const K& k) {
  if (!Side::kBlockScaled || Side::kScaleRows != 1 || Side::kGated) return false;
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
  wait_for_groups<K>();
  // Constant weights stream in while the previous kernel finishes.
  bool must_wait = !(Side::kIsB && K::kConstantWeights);

  Ring<K::kStages> ring;
  TileWalk<K> walk;
  for (Tile tile; walk.next(k, tile);) {
    const int batch = Side::codes(k).stride[0] == 0 ? 0 : tile.batch;
    // A gated map counts rows in eights of the output.
    const int row = Side::kGated ? (tile.n + slice / 2) / 8 : tile.first<Side>() + slice;
    const int first_scale = tile.first<Side>() - scales->shift(tile);
    const int scales_left = Side::scales(k).shape[1] - first_scale;
    const u32 bulk_bytes =
        scales_come_in_bulk<K, Side>(k) ? 4 * clamp<int>(scales_left, 0, sizeof scales->value / 4) : 0;
    if (must_wait) wait_for_predecessor();
    must_wait = false;
#pragma unroll 1
    for (int step = walk.first_step(k); step < walk.end_step(k); ++step, ring.advance()) {
      auto& stage = shared.stages[ring.stage];
      const u32 full = shared_address(&shared.full[ring.stage]);
      // This passes at once on the first lap.
      wait_barrier(shared_address(&shared.empty[ring.stage]), ring.phase ^ 1);
      if (elected()) {
        arrive_expecting(full, Side::kTile * kDepth + bulk_bytes);
        load_box<Side::kGated ? 5 : 3, kSharers>(
            shared_address(kSame<Side, Left<K>> ? stage.left : stage.right) + slice * kDepth, map,
            step * kDepth, row, batch, full, Side::kIsB && K::kWeightsReadOnce ? kEvictFirst : kEvictNormal);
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
    if (Tile next; K::kLateSuccessor && Side::kIsB && !TileWalk<K>(walk).next(k, next))
      let_successor_start(k);
  }
  if constexpr (Side::kBlockScaled) asm volatile("cp.async.wait_all;" ::: "memory");
}
