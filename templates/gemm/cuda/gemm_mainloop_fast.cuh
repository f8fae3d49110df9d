#pragma once

#include "gemm/cuda/gemm_mainloop.cuh"

// The main loop of fast_accum, and of 16-bit tokens by 16-bit weights. The sums stay in the tensor cores, and
// one step is in flight while the next is issued. The first of two warpgroups can take a tile's last steps
// ahead of the second, which hides part of each one's epilogue behind the other's products.
template <class K>
class FastMainloop : public Mainloop<K> {
  using Base = Mainloop<K>;
  using Base::ring;
  static constexpr int kStaggerSteps = K::kStaggerSteps;
  static constexpr bool kDeferStore = K::kDeferStore;  // Then it calls hooks.halfway().
  static_assert(!Base::kThreadsRead && K::kParts == 1 && K::kPieces == 1, "those need promotion");
  static_assert(kStaggerSteps == 0 || (K::kTeamWarpgroups == 2 && K::kTeams == 1 && K::kSplit == 1));
  static_assert(kStaggerSteps <= K::kStages, "the ring must hold those steps");
  static_assert(!kDeferStore || (K::kPanels > 0 && K::kTeams == 1 && K::kSplit == 1 && !K::kDividesK));

 public:
  using Base::Base;

  KJ_FN void run(const Tile& tile, int steps, Sums<K>& sums, auto hooks) {
    sums.clear();  // Or the ptxas of CUDA 12.8 serializes the instructions.
#pragma unroll
    for (auto& mma_tile : sums.value) pin(mma_tile);
    // The ring must be shorter than the tile, or the first warpgroup could signal twice before the second has
    // waited. And the deferred stores must leave before that wait.
    const bool is_long = steps > greater(K::kStages, 2 * kStaggerSteps);
    const bool staggers = kStaggerSteps > 0 && is_long && !Base::has_no_rows(tile, 1);
    const int yield_step = staggers && this->warpgroup == 1 ? steps - kStaggerSteps : -1;
    typename Base::Stage previous;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      const bool yields = kStaggerSteps > 0 && step == yield_step;
      if (yields) {
        wait_for_mma<0>();
        ring.release(previous);
        sync_threads(kTurnBarrier, 256);
      }
      ring.wait();
      begin_mma();
#pragma unroll
      for (int mma_tile = 0; mma_tile < K::kMmaTiles; ++mma_tile)
        this->multiply(sums.value[mma_tile], ring.stage().descriptor(this->shared.stages), 0, mma_tile, 0,
                       step > 0);
      commit_mma();
      wait_for_mma<1>();
      if (step > 0 && !yields) ring.release(previous);
      previous = ring.stage();
      if constexpr (kDeferStore) {
        if (step == steps / 2) hooks.halfway();
      }
    }
    if constexpr (kDeferStore) {
      if (steps == 0) hooks.halfway();
    }
    if (staggers && this->warpgroup == 0) signal_threads(kTurnBarrier, 256);
    hooks.issued();
    wait_for_mma<0>();
#pragma unroll
    for (auto& mma_tile : sums.value) pin(mma_tile);
    if (steps > 0) ring.release(previous);
  }
};
