#pragma once

#include "gemm/cuda/gemm_mainloop.cuh"

// The default main loop. The tensor cores sum one part of a step, which is then scaled and added in float32.
//
// A part is summed in units of one piece of one MMA tile. The tensor cores idle while a warpgroup promotes a
// unit, unless they have another's to run, or its own next one in a second set of partials. No unit stays in
// flight round the loop: ptxas would serialize them all.
template <class K>
class PromotingMainloop : public Mainloop<K> {
  using Base = Mainloop<K>;
  using Base::kPiece, Base::ring, Base::shared;
  static constexpr int kParts = K::kParts, kPieces = K::kPieces, kSets = K::kPartialSets;
  static constexpr int kPartUnits = K::kMmaTiles * kPieces, kUnits = kParts * kPartUnits;
  // A narrow wgmma is too short to hide a fence, and has few scales.
  static constexpr bool kTakesReceipt = Base::kThreadsRead && Right<K>::kTile <= 64;
  static_assert(kChunks % kParts == 0);
  static_assert(kPiece % 8 == 0 && kSets >= 1 && kSets <= kUnits);
  static_assert(K::kStaggerSteps == 0 && !K::kDeferStore, "only FastMainloop has those");

 public:
  using Base::Base;

  KJ_FN void run(const Tile& tile, int steps, Sums<K>& sums, auto hooks) {
    sums.clear();
    bool landed = false;
    Select<kTakesReceipt, Receipt, bool> receipt{};
    u32 descriptor = ring.stage().descriptor(shared.stages);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      if (__builtin_expect(!landed, 0)) ring.wait();
      sum_step(tile, sums, descriptor, landed, receipt);
    }
    hooks.issued();
  }

 private:
  // Under the last unit, the next step is prepared.
  KJ_FN void sum_step(const Tile& tile, Sums<K>& sums, u32& descriptor, bool& landed, auto& receipt) {
    const auto stage = ring.stage();
    StepScales<K> scales[kParts];
    typename Base::Ring::Finished finished;
    const auto start = [&](int unit) {
      const int part = unit / kPartUnits;
      if (unit % kPartUnits == 0) {
        // First: once wgmma runs, it keeps shared memory so busy that these reads would return late.
        scales[part] = scales_in(shared, stage, tile, part);
        asm volatile("" ::: "memory");
        if constexpr (kTakesReceipt) scales[part].add_to(receipt);
      }
      pin(partials[unit % kSets]);
      begin_mma();
      this->multiply(partials[unit % kSets], descriptor, part, mma_tile_of(unit), unit % kPieces, false);
      commit_mma();
      if (unit + 1 < kUnits) return;
      if (!kTakesReceipt) finished = ring.finish(stage);
      ring.advance();
      landed = ring.has_landed();
      descriptor = ring.stage().descriptor(shared.stages);
      asm volatile("" : "+r"(descriptor));  // Or it is worked out only at the top of the loop.
    };
#pragma unroll
    for (int unit = 0; unit < kSets; ++unit) start(unit);
#pragma unroll
    for (int unit = 0; unit < kUnits; ++unit) {
      unit + 1 < kUnits ? wait_for_mma<kSets - 1>() : wait_for_mma<0>();
      pin(partials[unit % kSets]);
      if (unit + 1 == kUnits) {
        if constexpr (kTakesReceipt) finished = ring.finish(stage, receipt);
        ring.release(finished);
      }
      scales[unit / kPartUnits].promote(sums, mma_tile_of(unit), partials[unit % kSets],
                                        unit % kPieces * kPiece / 2);
      if (unit + kSets < kUnits) start(unit + kSets);
    }
  }

  KJ_FN static int mma_tile_of(int unit) { return unit % kPartUnits / kPieces; }

  float partials[kSets][kPiece / 2];
};
