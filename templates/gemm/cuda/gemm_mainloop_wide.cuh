#pragma once

#include "gemm/cuda/gemm_mainloop.cuh"
#include "gemm/cuda/gemm_wgmma_packed.cuh"

// The main loop for 16-bit tokens by FP8 or 4-bit weights. Those are the left operand, and each thread widens
// its own into the registers that wgmma reads, one chunk ahead of the tensor cores.
//
// With K::kFastAccum the weights have no scales along K, or those fold into them. The tensor cores then keep
// the sums, which they do in float32 for these types. Otherwise each slice of a step has its own sums, which
// are scaled and added.

// As PackedPairs, for FP8 weights, which lie in the stage as TMA left them. It asks for the whole step at
// once: under wgmma, each read of shared memory is slow to return.
template <class K>
class Fp8Pairs {
  using T = typename K::A;
  using Scales = StagedScales<K, Left<K>>;

 public:
  static constexpr int kSlices = K::kParts;

  KJ_FN Fp8Pairs(u32 row, u32 thread) : row(row), first(swizzled<kDepth>(row * kDepth + thread * 2)) {}

  // Of the row that lies so many further on, which are whole MMA tiles.
  KJ_FN void read(const u8* stage, const Scales* staged, u32 further) {
#pragma unroll
    for (int i = 0; i < Scales::kInStage && Left<K>::kBlockScaled; ++i)
      scales[i] = staged[i].value[Scales::index_of(row + further)];
    if constexpr (K::kFastAccum && Left<K>::kBlockScaled)
      powers[0] = powers_of_two(bits_of(scales[0])), powers[1] = powers_of_two(bits_of(scales[0]) >> 8);
#pragma unroll
    for (int i = 0; i < 4 * kChunks; ++i)  // The swizzle moves 16 bytes as one.
      codes[i] = two_bytes_at(stage + further * kDepth + (first ^ i / 2 * 16) + i % 2 * 8);
  }

  KJ_FN Pairs pairs(int chunk) const {
    Pairs pairs;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      pairs.of[j] = pair_from_fp8<T, typename K::B>(codes[4 * chunk + j]);
      if constexpr (K::kFastAccum && Left<K>::kBlockScaled) {
        static_assert(Left<K>::kExponents && kSame<T, bf16>, "no other scales fold");
        pairs.of[j] =
            pair_product<T>(pairs.of[j], half_twice(powers[part_of(chunk) % 2], part_of(chunk) / 2));
      }
    }
    return pairs;
  }

  KJ_FN float factor(int chunk) const {
    return Scales::scale(scales[Scales::slot(part_of(chunk))], part_of(chunk));
  }

 private:
  KJ_FN static int part_of(int chunk) { return chunk * kSlices / kChunks; }

  // As scale_value, from the low byte of each half of a word to bf16.
  KJ_FN static u32 powers_of_two(u32 exponents) {
    u32 pair = (exponents & 0xff * kEachHalf) << 7;
    asm("max.u16x2 %0, %0, %1; fma.rn.bf16x2 %0, %0, %2, %0;" : "+r"(pair) : "r"(0x40 * kEachHalf), "r"(0));
    return pair;
  }

  const u32 row, first;
  u16 codes[4 * kChunks];
  float scales[Scales::kInStage];
  u32 powers[2];  // Of the even parts, and of the odd ones.
};

template <class K>
class WideMainloop : public Mainloop<K> {
  using Base = Mainloop<K>;
  using Base::ring, Base::shared;
  using Row = Select<Left<K>::kPacked, PackedPairs<K>, Fp8Pairs<K>>;
  static constexpr bool kPromotes = !K::kFastAccum;
  static_assert(K::kSwap && K::kTeams == 1 && K::kPieces == 1 && !K::kTakesTurns);
  static_assert(!kPromotes || kChunks % Row::kSlices == 0, "a slice is whole chunks");
  static_assert(K::kStaggerSteps == 0 && !K::kDeferStore, "only FastMainloop has those");

 public:
  using Base::Base;

  KJ_FN void run(const Tile& tile, int steps, Sums<K>& sums, auto hooks) {
    sums.clear();
    Receipt receipt;  // Of the factors. All else that is loaded goes into wgmma.
    Row rows[] = {own_row(tile, 0), own_row(tile, 1)};
    if (steps > 0) read(rows, 0);
#pragma unroll 1
    for (int left = steps; left > 0; --left) {
      const auto stage = ring.stage();
      add_step(sums, rows, receipt, [&](int mma_tile) {
        if (mma_tile == K::kMmaTiles) ring.advance();
        if (mma_tile < K::kMmaTiles || left > 1) read(rows, mma_tile % K::kMmaTiles);
      });
      ring.release(ring.finish(stage, receipt));
    }
    hooks.issued();
  }

 private:
  KJ_FN static Row own_row(const Tile& tile, int i) {
    if constexpr (Left<K>::kPacked) {
      return {PackedRuns<K>::own_row(tile, i), threadIdx.x % 4};
    } else {
      return {u32(Sums<K>::left(0, 2 * i)), threadIdx.x % 4};
    }
  }

  KJ_FN void read(Row (&rows)[2], int mma_tile) const {
    if (mma_tile == 0) ring.wait();
    const u8* weights = ring.stage().of(shared.stages).left;
#pragma unroll
    for (Row& row : rows) {
      if constexpr (Left<K>::kPacked) {
        row.read(weights + mma_tile * PackedRuns<K>::kMmaTileBytes);
      } else {
        row.read(weights, ring.stage().of(shared.left_scales), 64 * mma_tile);
      }
    }
  }

  // Under a MMA tile's last products, `read_next` puts the next one's codes into `rows`. No wgmma stays in
  // flight round the loop, where ptxas would reuse the registers that it reads.
  KJ_FN void add_step(Sums<K>& sums, const Row (&rows)[2], Receipt& receipt, auto read_next) {
    const u32 tokens = ring.stage().descriptor(shared.stages) + K::kLeftBytes / 16;
    StepScales<K> scales;
    const auto pin_sums = [&] {
#pragma unroll
      for (auto& mma_tile : sums.value) pin(mma_tile);
    };
    const auto promote = [&](int mma_tile) {
      wait_for_mma<0>();
      pin(partial);
      scales.promote(sums, mma_tile, partial);
    };
    if constexpr (!kPromotes) pin_sums();
#pragma unroll
    for (int unit = 0; unit < K::kMmaTiles * kChunks; ++unit) {
      const int mma_tile = unit / kChunks, chunk = unit % kChunks;
      // An instruction's four registers: the thread's two rows, and then the same eight elements further on.
      u32 left[8];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Pairs pairs = rows[i].pairs(chunk);
#pragma unroll
        for (int j = 0; j < 4; ++j) left[2 * j + i] = pairs.of[j];
      }
      pin(left);
      const bool begins_slice = kPromotes && chunk * Row::kSlices % kChunks == 0;
      if (begins_slice) {
        if (unit > 0) promote((unit - 1) / kChunks);
#pragma unroll
        for (int i = 0; i < 2; ++i) receipt.add(scales.left[mma_tile][i] = rows[i].factor(chunk));
        pin(partial);
      }
      begin_mma();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        K::mma(kPromotes ? partial : sums.value[mma_tile], &left[4 * i],
               tile_descriptor(tokens + descriptor_offset<Right<K>>(2 * chunk + i)), !begins_slice || i > 0);
      }
      commit_mma();
      if (chunk == kChunks - 1) read_next(mma_tile + 1);
      wait_for_mma<1>();  // The last chunk's registers are then free for the next.
    }
    if constexpr (kPromotes) {
      promote(K::kMmaTiles - 1);
    } else {
      wait_for_mma<0>();
      pin_sums();
    }
  }

  float partial[Sums<K>::kCount];
};
