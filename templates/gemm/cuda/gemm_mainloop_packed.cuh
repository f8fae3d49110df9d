#pragma once

#include "gemm/cuda/gemm_mainloop.cuh"
#include "gemm/cuda/gemm_wgmma_packed.cuh"

// The main loop for FP8 tokens by 4-bit weights. Those are always the left operand, which wgmma can take from
// registers. A stage holds them as they were packed, and each consumer thread widens its own.
//
// With K::kFastAccum the tensor cores keep the sums of all steps whose scales fold into the codes.

// One warpgroup's products over one tile.
template <class K>
class PackedProduct {
  static_assert(K::kSwap && K::kTeams == 1 && K::kPieces == 1 && K::kClusterM == 1);
  static_assert(kChunks % K::kParts == 0 && kChunks % K::kStepScales == 0);
  static_assert(!K::kFastAccum || (FormatOf<K>::kExponents && K::kParts == 1), "other scales need promotion");
  static_assert(K::kStaggerSteps == 0 && !K::kDeferStore, "only FastMainloop has those");

 public:
  Receipt receipt;  // Of the scales. The codes, exponents and zeros all go into wgmma.

  KJ_FN PackedProduct(const Tile& tile, u32 warpgroup) : tile(tile), warpgroup(warpgroup) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      own[i] = Row(PackedRuns<K>::own_row(tile, i), threadIdx.x % 4);
#pragma unroll
      for (int mma_tile = 0; mma_tile < K::kMmaTiles; ++mma_tile) {
        const u32 top = Sums<K>::left(mma_tile, 0) / 64 * 64;
        watched[mma_tile][i] = Row(PackedRuns<K>::row_in_stage(tile, top + 32 * i + threadIdx.x % 32));
      }
    }
  }

  // Asks for a step's codes from its stage, which must be full. Nothing here waits for them.
  KJ_FN void read(const u8* stage) {
#pragma unroll
    for (int mma_tile = 0; mma_tile < K::kMmaTiles; ++mma_tile) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Row& row = own[i];
        const u8* units = stage + mma_tile * PackedRuns<K>::kMmaTileBytes;
        Held& to = held[mma_tile][i];
        to.codes = row.words(units);
        if constexpr (Format::kExponents)
          to.exponents = row.exponents(units), to.watched = watched[mma_tile][i].exponents(stage);
        if constexpr (!Format::kExponents) to.factors = row.scales(units);
        if constexpr (K::kHasZeros) to.zeros = row.zeros(units);
      }
    }
  }

  // The step that was read last. `read_next` runs under its last wgmma, which hides the wait for shared
  // memory.
  KJ_FN void add_step(Sums<K>& sums, const WgmmaShared<K>& shared, typename Mainloop<K>::Stage stage,
                      auto read_next) {
    tokens = descriptor_address(shared_address(stage.of(shared.stages).right));
#pragma unroll
    for (int part = 0; part < K::kParts; ++part) {
      const StepScales<K> scales = scales_in(shared, stage, tile, part);
#pragma unroll
      for (int mma_tile = 0; mma_tile < K::kMmaTiles; ++mma_tile) {
        const int first = part * kPartChunks;
        const auto meanwhile = [&] {
          if (mma_tile == 0) scales.add_to(receipt);
          if (part == K::kParts - 1 && mma_tile == K::kMmaTiles - 1) read_next();
        };
        if constexpr (Format::kExponents) {
          const auto left =
              widened<kPartChunks>(mma_tile, first);  // Ahead of the branch, whose wait it hides.
          if (__builtin_expect(scales_fold(mma_tile), 1)) {
            if constexpr (K::kFastAccum) {
              multiply(sums.value[mma_tile], left, first, true, meanwhile);
            } else {
              multiply(partial, left, first, false, meanwhile);
              scales.promote(sums, mma_tile, partial);
            }
          } else {
            Turns<K>::take(warpgroup), Turns<K>::pass(warpgroup);
            add_unfolded(sums, scales, mma_tile, first,
                         stage.of(shared.stages).left + mma_tile * PackedRuns<K>::kMmaTileBytes);
            meanwhile();
          }
        } else {
          add_groups(sums, scales, mma_tile, first, meanwhile);
        }
      }
    }
  }

 private:
  using Row = PackedRow<K>;
  using Format = FormatOf<K>;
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
  KJ_FN bool scales_fold(int mma_tile) const {
    return __all_sync(
        kAllLanes, Format::all_fold(held[mma_tile][0].watched) & Format::all_fold(held[mma_tile][1].watched));
  }

  template <int kCount>
  KJ_FN Operand<kCount> widened(int mma_tile, int first) const {
    Operand<kCount> left;
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
      const Held& row = held[mma_tile][i % 2];
      const int chunk = first + i / 2;
      const u32 word = row.codes.of[chunk];
      if constexpr (Format::kExponents) {
        left.set(i / 2, i % 2, Format::widen(word, look_up_bytes(row.exponents, 0, 0x4440 + chunk)));
      } else {
        const u32 zero = K::kHasZeros ? row.zeros.of[chunk / kSliceChunks] : kDefaultZero;
        left.set(i / 2, i % 2, Format::widen(word, zero));
      }
    }
#pragma unroll
    for (auto& chunk : left.of) pin(chunk);
    return left;
  }

  // `left` must not come from an earlier round of a loop: ptxas would then reuse its registers under wgmma.
  template <bool kInTurn = true, int kSums, int kCount>
  KJ_FN void multiply(float (&into)[kSums], const Operand<kCount>& left, int first, bool add, auto meanwhile,
                      int first_token = 0) {
    pin(into);
    if (kInTurn) Turns<K>::take(warpgroup);
    begin_mma();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const u64 right = tile_descriptor(tokens + first_token * kDepth / 16 + 2 * (first + i));
      if constexpr (kSums == Sums<K>::kCount) {
        K::mma(into, left.of[i], right, add || i > 0);
      } else {
        K::narrow_mma(into, left.of[i], right, add || i > 0);
      }
    }
    commit_mma();
    if (kInTurn) Turns<K>::pass(warpgroup);
    meanwhile();
    wait_for_mma<0>();
    pin(into);
  }

  KJ_FN void add_groups(Sums<K>& sums, StepScales<K> scales, int mma_tile, int first, auto meanwhile) {
    constexpr int kCount = lesser(kSliceChunks, kPartChunks);
#pragma unroll
    for (int begin = first; begin < first + kPartChunks; begin += kCount) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        receipt.add(scales.left[mma_tile][i] =
                        Format::factor(held[mma_tile][i].factors.of[begin / kSliceChunks]));
      multiply(partial, widened<kCount>(mma_tile, begin), begin, false, [&] {
        if (begin + kCount == first + kPartChunks) meanwhile();
      });
      scales.promote(sums, mma_tile, partial);
    }
  }

  // Rare, so it is a loop, which compiles sooner.
  KJ_FN void add_unfolded(Sums<K>& sums, StepScales<K> scales, int mma_tile, int first, const u8* weights) {
#pragma unroll 1
    for (int chunk = first; chunk < first + kPartChunks; ++chunk) {
      Operand<1> left;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        scales.left[mma_tile][i] = Format::factor(own[i].scales(weights).of[chunk]);
        receipt.add(scales.left[mma_tile][i]);
        left.set(0, i, Format::widen(own[i].words(weights).of[chunk], Format::kOne));
      }
      pin(left.of[0]);
#pragma unroll
      for (int token = 0; token < K::kTileM; token += K::kPartialTokens) {
        multiply<false>(partial, left, chunk, false, [] {}, token);
        scales.promote(sums, mma_tile, partial, token / 2);
      }
    }
  }

  const Tile& tile;
  const u32 warpgroup;
  Row own[2], watched[K::kMmaTiles][2];
  Held held[K::kMmaTiles][2];
  u32 tokens;  // The descriptor of this step's.
  // With K::kFastAccum only add_unfolded needs these, and the tile leaves room for a few tokens' at a time.
  float partial[K::kPartialTokens / 2];
};

template <class K>
class PackedMainloop : public Mainloop<K> {
  using Base = Mainloop<K>;
  using Base::ring, Base::shared;

 public:
  using Base::Base;

  KJ_FN void run(const Tile& tile, int steps, Sums<K>& sums, auto hooks) {
    sums.clear();
    PackedProduct<K> product(tile, this->warpgroup);
    const auto read = [&] {
      ring.wait();
      product.read(ring.stage().of(shared.stages).left);
    };
    if (steps > 0) read();
#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      const auto stage = ring.stage();
      ring.advance();
      product.add_step(sums, shared, stage, [&] {
        if (left > 1) read();
      });
      ring.release(ring.finish(stage, product.receipt));
    }
    hooks.issued();
  }
};
