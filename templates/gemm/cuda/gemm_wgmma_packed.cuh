#pragma once

#include "gemm/cuda/gemm_wgmma_shared.cuh"
#include "pack4/widen.hpp"

// 4-bit weights are always the left operand, which wgmma can take from registers. A stage holds them as they
// were packed, and each consumer thread widens its own.

// Where a tile's units lie in a matrix and in a stage. Gate and up are a run each. Rows past the end stand
// for the last one that exists, so no thread reads what was not loaded.
template <class K>
class PackedRuns {
  using B = Factor<K, true>;
  static constexpr u32 kRuns = B::kGated ? 2 : 1, kUnitBytes = PackedRow<K>::kUnitBytes;
  // Up may begin within a unit.
  static constexpr u32 kRunUnits = B::kTile / kRuns / kUnitRows + (B::kGated ? 1 : 0);
  static_assert(kRuns * kRunUnits * kUnitBytes <= K::kLeftBytes);

  KJ_FN static u32 first_unit(const Tile& tile, u32 run) { return u32(tile.row<B>(8 * run)) / kUnitRows; }

  KJ_FN static u32 run_bytes(const Tile& tile, u32 run) {
    const u32 last = tile.row<B>(B::kTile - 1 - 8 * (kRuns - 1 - run));
    return (last / kUnitRows + 1 - first_unit(tile, run)) * kUnitBytes;
  }

 public:
  KJ_FN static u32 bytes(const Tile& tile) {
    return run_bytes(tile, 0) + (B::kGated ? run_bytes(tile, 1) : 0);
  }

  KJ_FN static void load(const K& k, const Tile& tile, int step, u32 stage, u32 barrier, u64 policy) {
#pragma unroll
    for (u32 run = 0; run < kRuns; ++run) {
      load_bytes(stage + run * kRunUnits * kUnitBytes, k.packed().at(tile.batch, step, first_unit(tile, run)),
                 run_bytes(tile, run), barrier, policy);
    }
  }

  // A row of the tile, counted from the first one of the stage.
  KJ_FN static u32 row_in_stage(const Tile& tile, u32 offset) {
    const u32 run = offset / 8 % kRuns;
    return tile.row<B>(offset) + (run * kRunUnits - first_unit(tile, run)) * kUnitRows;
  }
};

// One warpgroup's products over one tile.
template <class K>
class PackedProduct {
 public:
  KJ_FN explicit PackedProduct(const Tile& tile) : tile(tile) {
#pragma unroll
    for (int slab = 0; slab < K::kSlabs; ++slab) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        own[slab][i] = Row(PackedRuns<K>::row_in_stage(tile, Sums<K>::left(slab, 2 * i)), threadIdx.x % 4);
        const u32 top = Sums<K>::left(slab, 0) / 64 * 64;
        watched[slab][i] = Row(PackedRuns<K>::row_in_stage(tile, top + 32 * i + threadIdx.x % 32));
      }
    }
  }

  // Takes a step's codes from its stage, which must be full.
  KJ_FN void read(const u8* units) {
#pragma unroll
    for (int slab = 0; slab < K::kSlabs; ++slab) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Row& row = own[slab][i];
        Held& to = held[slab][i];
        to.codes = row.words(units);
        if constexpr (K::kPacking == Packing::mxfp4) to.exponents = row.exponents(units);
        if constexpr (K::kPacking == Packing::int4) to.factors = row.scales(units);
        if constexpr (K::kHasZeros) to.zeros = row.zeros(units);
      }
      if constexpr (K::kPacking == Packing::mxfp4) folds[slab] = scales_fold(units, slab);
    }
  }

  // The step that was read last. `read_next` runs under its last wgmma, which hides the wait for shared
  // memory.
  KJ_FN void add_step(Sums<K>& sums, const WgmmaShared<K>& shared, u32 stage, auto read_next) {
    tokens = descriptor_address(shared_address(shared.stages[stage].right));
#pragma unroll
    for (int part = 0; part < K::kParts; ++part) {
      StepScales<K> scales(tile, shared.left_scales[stage][part], shared.right_scales[stage][part]);
#pragma unroll
      for (int slab = 0; slab < K::kSlabs; ++slab) {
        const auto meanwhile = [&] {
          if (part == K::kParts - 1 && slab == K::kSlabs - 1) read_next();
        };
        if constexpr (K::kPacking == Packing::int4) {
          add_int4(sums, scales, slab, part * kPartChunks, meanwhile);
        } else if (folds[slab]) {
          add<kPartChunks>(sums, scales, slab, part * kPartChunks, meanwhile, [&](int i, int chunk) {
            const Held& row = held[slab][i];
            return Mxfp4::widen(row.codes.of[chunk], look_up_bytes(row.exponents, 0, 0x4440 + chunk));
          });
        } else {
          add_unfolded(sums, scales, slab, part * kPartChunks, shared.stages[stage].left);
          meanwhile();
        }
      }
    }
  }

 private:
  using Row = PackedRow<K>;
  static constexpr int kPartChunks = kChunks / K::kParts;

  struct Held {
    typename Row::Words codes;
    u32 exponents;
    typename Row::Scales factors;
    typename Row::Zeros zeros;
  };

  // Each warp looks at all 64 rows, since the four must run the same instructions.
  KJ_FN bool scales_fold(const u8* units, int slab) const {
    return __all_sync(kAllLanes, Mxfp4::all_fold(watched[slab][0].exponents(units)) &
                                     Mxfp4::all_fold(watched[slab][1].exponents(units)));
  }

  // `widened(i, chunk)` is a chunk of this thread's row i. Each is widened under the wgmma of the one before.
  template <int kCount>
  KJ_FN void add(Sums<K>& sums, const StepScales<K>& scales, int slab, int first, auto meanwhile,
                 auto widened) {
    pin(partial);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Widened upper = widened(0, first + i), lower = widened(1, first + i);
      u32 left[] = {upper.low, lower.low, upper.high, lower.high};
      pin(left);
      begin_mma();
      K::mma(partial, left, tile_descriptor(tokens + 2 * (first + i)), i > 0);
    }
    commit_mma();
    meanwhile();
    wait_for_mma<0>();
    pin(partial);
    scales.promote(sums, slab, partial);
  }

  KJ_FN void add_int4(Sums<K>& sums, StepScales<K> scales, int slab, int first, auto meanwhile) {
    constexpr int kSliceChunks = kChunks / K::kStepScales, kCount = lesser(kSliceChunks, kPartChunks);
#pragma unroll
    for (int begin = first; begin < first + kPartChunks; begin += kCount) {
      const int slice = begin / kSliceChunks;
#pragma unroll
      for (int i = 0; i < 2; ++i) scales.left[slab][i] = widen(held[slab][i].factors.of[slice]);
      const auto if_last = [&] {
        if (begin + kCount == first + kPartChunks) meanwhile();
      };
      add<kCount>(sums, scales, slab, begin, if_last, [&](int i, int chunk) {
        const Held& row = held[slab][i];
        return Int4::widen(row.codes.of[chunk], K::kHasZeros ? row.zeros.of[slice] : Int4::kDefaultZero);
      });
    }
  }

  // Rare, so it is a loop, which compiles sooner.
  KJ_FN void add_unfolded(Sums<K>& sums, StepScales<K> scales, int slab, int first, const u8* weights) {
#pragma unroll 1
    for (int chunk = first; chunk < first + kPartChunks; ++chunk) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        scales.left[slab][i] = Mxfp4::factor(own[slab][i].scales(weights).of[chunk]);
      add<1>(
          sums, scales, slab, chunk, [] {},
          [&](int i, int) { return Mxfp4::widen(own[slab][i].words(weights).of[chunk], Mxfp4::kOne); });
    }
  }

  const Tile& tile;
  Row own[K::kSlabs][2], watched[K::kSlabs][2];
  Held held[K::kSlabs][2];
  bool folds[K::kSlabs];
  u32 tokens;  // The descriptor of this step's.
  float partial[Sums<K>::kCount];
};
