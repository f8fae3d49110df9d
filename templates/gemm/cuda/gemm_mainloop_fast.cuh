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
    sums.clear();
#pragma unroll
    for (auto& mma_tile : sums.value) pin(mma_tile);
    // The ring must be shorter than the tile, or the first warpgroup could signal twice before the second has
    // waited. And the deferred stores must leave before that wait.
    const bool is_long = steps > greater(K::kStages, 2 * kStaggerSteps);
    const bool staggers = kStaggerSteps > 0 && is_long && !Base::has_no_rows(tile, 1);
    const bool yields = staggers && this->warpgroup == 1;
    InFlight last;
    // The tensor cores would wait for any test in the loop over steps. So it runs in up to three legs: to the
    // deferred stores, to where the second warpgroup yields, and to the end.
#pragma unroll 1
    for (int leg = kDeferStore ? 0 : 1, step = 0; leg < (kStaggerSteps > 0 ? 3 : 2); ++leg) {
      const int stop =
          leg == 0 ? min(steps / 2 + 1, steps) : steps - (leg == 1 && yields ? kStaggerSteps : 0);
      if (stop > step) sum_steps(stop - step, (K::kTileM - tile.height) / 8, sums, last);
      step = stop;
      if constexpr (kDeferStore) {
        if (leg == 0) hooks.halfway();
      }
      if (leg == 1 && yields) finish(last), sync_threads(kTurnBarrier, 256);
    }
    if (staggers && this->warpgroup == 0) signal_threads(kTurnBarrier, 256);
    hooks.issued();
    finish(last);
#pragma unroll
    for (auto& mma_tile : sums.value) pin(mma_tile);
  }

 private:
  // The step whose stage is still to be released.
  struct InFlight {
    typename Base::Stage stage;
    bool exists = false;
  };

  // `count` is at least 1. Each height that the tile may shrink to has a loop of its own.
  template <int kSpared = 0>
  KJ_FN void sum_steps(int count, int spared, Sums<K>& sums, InFlight& last) {
    if constexpr (kSpared < K::kSpareEights) {
      if (spared > kSpared) return sum_steps<kSpared + 1>(count, spared, sums, last);
    }
#pragma unroll 1
    do {
      const auto stage = ring.stage();
      ring.wait();
      const u32 descriptor = stage.descriptor(this->shared.stages);
      this->template multiply<K::kMmaTiles, kSpared>(sums.value[0], descriptor, 0, 0, 0, true);
      ring.advance();
      wait_for_mma<1>();
      ring.release(ring.finish(last.stage), last.exists);
      last = {stage, true};
    } while (--count > 0);
  }

  KJ_FN void finish(InFlight& last) {
    wait_for_mma<0>();
    ring.release(ring.finish(last.stage), last.exists);
    last.exists = false;
  }
};
