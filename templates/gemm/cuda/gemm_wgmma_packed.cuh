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

  // Asks for a step's codes from its stage, which must be full. Nothing here waits for them.
  KJ_FN void read(const u8* units) {
#pragma unroll
    for (int slab = 0; slab < K::kSlabs; ++slab) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Row& row = own[slab][i];
        Held& to = held[slab][i];
        to.codes = row.words(units);
        if constexpr (kMxfp4)
          to.exponents = row.exponents(units), to.watched = watched[slab][i].exponents(units);
        if constexpr (!kMxfp4) to.factors = row.scales(units);
        if constexpr (K::kHasZeros) to.zeros = row.zeros(units);
      }
    }
  }

  // The step that was read last. `read_next` runs under its last wgmma, which hides the wait for shared
  // memory.
  KJ_FN void add_step(Sums<K>& sums, const WgmmaShared<K>& shared, u32 stage, auto read_next) {
    tokens = descriptor_address(shared_address(shared.stages[stage].right));
#pragma unroll
    for (int part = 0; part < K::kParts; ++part) {
      const StepScales<K> scales(tile, shared.left_scales[stage][part], shared.right_scales[stage][part]);
#pragma unroll
      for (int slab = 0; slab < K::kSlabs; ++slab) {
        const int first = part * kPartChunks;
        const auto meanwhile = [&] {
          if (part == K::kParts - 1 && slab == K::kSlabs - 1) read_next();
        };
        if constexpr (kMxfp4) {
          const auto left = widened<kPartChunks>(slab, first);  // Ahead of the branch, whose wait it hides.
          if (__builtin_expect(scales_fold(slab), 1)) {
            multiply(left, first, meanwhile);
            scales.promote(sums, slab, partial);
          } else {
            add_unfolded(sums, scales, slab, first, shared.stages[stage].left);
            meanwhile();
          }
        } else {
          add_int4(sums, scales, slab, first, meanwhile);
        }
      }
    }
  }

 private:
  using Row = PackedRow<K>;
  static constexpr bool kMxfp4 = K::kPacking == Packing::mxfp4;
  static constexpr int kPartChunks = kChunks / K::kParts, kSliceChunks = kChunks / K::kStepScales;

  struct Held {
    typename Row::Words codes;
    u32 exponents, watched;
    typename Row::Scales factors;
    typename Row::Zeros zeros;
  };

  // wgmma's left operand for some chunks.
  template <int kCount>
  struct Operand {
    u32 of[kCount][4];

    KJ_FN void set(int chunk, int row, Widened bytes) {
      of[chunk][row] = bytes.low, of[chunk][2 + row] = bytes.high;
    }
  };

  // Each warp looks at all 64 rows, since the four must run the same instructions.
  KJ_FN bool scales_fold(int slab) const {
    return __all_sync(kAllLanes,
                      Mxfp4::all_fold(held[slab][0].watched) & Mxfp4::all_fold(held[slab][1].watched));
  }

  template <int kCount>
  KJ_FN Operand<kCount> widened(int slab, int first) const {
    Operand<kCount> left;
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      const Held& row = held[slab][i % 2];
      const int chunk = first + i / 2;
      const u32 word = row.codes.of[chunk];
      left.set(
          i / 2, i % 2,
          kMxfp4 ? Mxfp4::widen(word, look_up_bytes(row.exponents, 0, 0x4440 + chunk))
                 : Int4::widen(word, K::kHasZeros ? row.zeros.of[chunk / kSliceChunks] : Int4::kDefaultZero));
    }
#pragma unroll
    for (auto& chunk : left.of) pin(chunk);
    return left;
  }

  // `left` must not come from an earlier round of a loop: ptxas would then reuse its registers under wgmma.
  template <int kCount>
  KJ_FN void multiply(const Operand<kCount>& left, int first, auto meanwhile) {
    pin(partial);
    begin_mma();
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      K::mma(partial, left.of[i], tile_descriptor(tokens + 2 * (first + i)), i > 0);
    commit_mma();
    meanwhile();
    wait_for_mma<0>();
    pin(partial);
  }

  KJ_FN void add_int4(Sums<K>& sums, StepScales<K> scales, int slab, int first, auto meanwhile) {
    constexpr int kCount = lesser(kSliceChunks, kPartChunks);
#pragma unroll
    for (int begin = first; begin < first + kPartChunks; begin += kCount) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        scales.left[slab][i] = widen(held[slab][i].factors.of[begin / kSliceChunks]);
      multiply(widened<kCount>(slab, begin), begin, [&] {
        if (begin + kCount == first + kPartChunks) meanwhile();
      });
      scales.promote(sums, slab, partial);
    }
  }

  // Rare, so it is a loop, which compiles sooner.
  KJ_FN void add_unfolded(Sums<K>& sums, StepScales<K> scales, int slab, int first, const u8* weights) {
#pragma unroll 1
    for (int chunk = first; chunk < first + kPartChunks; ++chunk) {
      Operand<1> left;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        scales.left[slab][i] = Mxfp4::factor(own[slab][i].scales(weights).of[chunk]);
        left.set(0, i, Mxfp4::widen(own[slab][i].words(weights).of[chunk], Mxfp4::kOne));
      }
      pin(left.of[0]);
      multiply(left, chunk, [] {});
      scales.promote(sums, slab, partial);
    }
  }

  const Tile& tile;
  Row own[K::kSlabs][2], watched[K::kSlabs][2];
  Held held[K::kSlabs][2];
  u32 tokens;  // The descriptor of this step's.
  float partial[Sums<K>::kCount];
};
