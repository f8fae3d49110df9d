#pragma once

#include "gemm/cuda/gemm_mainloop.cuh"

// The default main loop. The tensor cores sum one part of a step, which is then scaled and added in float32.
//
// A part is summed in units of one piece of one MMA tile. The tensor cores idle while a warpgroup promotes a
// unit, unless they have another's to run, or its own next one in a second set of partials. No unit stays in
// flight round the loop: ptxas would serialize them all.
//
// So whatever lies between a step's last unit and the next one's first costs time. With K::kReadsAhead that
// is the promotion alone: the next step's scales are read before it, and the stage is released after it.
template <class K>
class PromotingMainloop : public Mainloop<K> {
  using Base = Mainloop<K>;
  using Base::kPiece, Base::ring, Base::shared;
  static constexpr int kParts = K::kParts, kPieces = K::kPieces, kSets = K::kPartialSets;
  static constexpr int kPartUnits = K::kMmaTiles * kPieces, kUnits = kParts * kPartUnits;
  static constexpr bool kAhead = K::kReadsAhead;
  // A narrow wgmma is too short to hide a fence, and a fence would also wait for what is read ahead.
  static constexpr bool kTakesReceipt = Base::kThreadsRead && (Right<K>::kTile <= 64 || kAhead);
  static_assert(kChunks % kParts == 0 && (kParts == 1 || !kAhead));
  static_assert(kPiece % 8 == 0 && kSets >= 1 && kSets <= kUnits);
  static_assert(K::kStaggerSteps == 0 && K::kSpareEights == 0 && !K::kDeferStore,
                "only FastMainloop has those");

 public:
  using Base::Base;

  KJ_FN void run(const Tile& tile, int steps, Sums<K>& sums, auto hooks) {
    sums.clear();
    Carried carried{.descriptor = ring.stage().descriptor(shared.stages)};
    if (kAhead && steps > 0) {
      ring.wait();
      carried.scales = scales_in(shared, ring.stage(), tile, 0);
    }
    // In pairs, ptxas sets the second step up while the first one's products run.
#pragma unroll(K::kPairsSteps ? 2 : 1)
    for (int step = 0; step < steps; ++step) {
      if (!kAhead && __builtin_expect(!carried.landed, 0)) ring.wait();
      sum_step(tile, sums, carried, step == 0, step + 1 == steps);
    }
    if (kAhead && steps > 0) ring.release(carried.finished);
    hooks.issued();
  }

 private:
  // From one step to the next.
  struct Carried {
    u32 descriptor;
    bool landed = false;
    StepScales<K> scales = {};
    typename Base::Ring::Finished finished = {};
    Select<kTakesReceipt, Receipt, bool> receipt = {};
  };

  // Under the last unit, the next step is prepared.
  KJ_FN void sum_step(const Tile& tile, Sums<K>& sums, Carried& carried, bool is_first, bool is_last) {
    const auto stage = ring.stage();
    StepScales<K> scales[kParts];
    const auto finish = [&] {
      if constexpr (kTakesReceipt) return ring.finish(stage, carried.receipt);
      return ring.finish(stage);
    };
    const auto start = [&](int unit) {
      const int part = unit / kPartUnits;
      if (unit % kPartUnits == 0) {
        // First: once wgmma runs, it keeps shared memory so busy that these reads would return late.
        scales[part] = kAhead ? carried.scales : scales_in(shared, stage, tile, part);
        asm volatile("" ::: "memory");
        if constexpr (kTakesReceipt) scales[part].add_to(carried.receipt);
      }
      pin(partials[unit % kSets]);
      this->template multiply<1>(partials[unit % kSets], carried.descriptor, part, mma_tile_of(unit),
                                 unit % kPieces, false);
      if (kAhead && unit == 0) ring.release(carried.finished, !is_first);
      if (unit + 1 < kUnits) return;
      if (kAhead || !kTakesReceipt) carried.finished = finish();
      ring.advance();
      if (!kAhead) carried.landed = ring.has_landed();
      if (kAhead && !is_last) ring.wait();
      // The last step reads its own again, for nothing: a branch would cost a copy of each scale.
      if (kAhead) carried.scales = scales_in(shared, is_last ? stage : ring.stage(), tile, 0);
      carried.descriptor = ring.stage().descriptor(shared.stages);
      asm volatile("" : "+r"(carried.descriptor));  // Or it is worked out only at the top of the loop.
    };
#pragma unroll
    for (int unit = 0; unit < kSets; ++unit) start(unit);
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      unit + 1 < kUnits ? wait_for_mma<kSets - 1>() : wait_for_mma<0>();
      pin(partials[unit % kSets]);
      if (!kAhead && unit + 1 == kUnits) ring.release(kTakesReceipt ? finish() : carried.finished);
      scales[unit / kPartUnits].promote(sums, mma_tile_of(unit), partials[unit % kSets],
                                        unit % kPieces * kPiece / 2);
      if (unit + kSets < kUnits) start(unit + kSets);
    }
  }

  KJ_FN static int mma_tile_of(int unit) { return unit % kPartUnits / kPieces; }

  float partials[kSets][kPiece / 2];
};
