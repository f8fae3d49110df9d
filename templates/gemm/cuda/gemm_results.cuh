#pragma once

#include "gemm/cuda/gemm_held_input.cuh"

// The epilogue's expression, over a thread's sums. A short one is evaluated where its result is stored. A
// long one runs beforehand, in a loop: a copy for each sum would take minutes to compile, and a call would
// serialize wgmma.

// From the registers of result `i` in `mma_tile`. What they hold belongs in `home_tile`, `shift` sums further
// on.
template <class K>
KJ_FN float evaluate_result(const K& k, const Tile& tile, const Sums<K>& sums, int mma_tile, int i,
                            int home_tile, int shift) {
  const int first = first_sum_of<K>(i);
  const float* sum = &sums.value[mma_tile][first];
  float values[K::kValues] = {*sum, *sum, sum[!K::kGated ? 0 : K::kSwap ? 2 : 4]};
  k.for_each_input([&](int slot, auto input, auto width) {
    values[slot] = slot == K::kHeldInput
                       ? held_element(input, sums.held[mma_tile][i / 2], i % 2)
                       : input_for<K, decltype(width)::kElements>(input, tile, home_tile, shift + first);
  });
  return K::evaluate(values);
}

// Moves all the elements kBy places towards the front.
template <int kBy, class T, int kMmaTiles, int kCount>
KJ_FN void shift_down(T (&mma_tiles)[kMmaTiles][kCount]) {
#pragma unroll
  for (int i = kBy; i < kMmaTiles * kCount; ++i)
    mma_tiles[(i - kBy) / kCount][(i - kBy) % kCount] = mma_tiles[i / kCount][i % kCount];
}

// Leaves each result of a long expression in place of its first sum. A loop cannot index registers, so each
// round takes the sums at the front, moves the others down, and puts its results at the back.
template <class K>
KJ_FN void evaluate_long_expression(const K& k, const Tile& tile, Sums<K>& sums) {
  if constexpr (K::kLongExpression) {
    constexpr int kCount = Sums<K>::kCount, kTaken = lesser(kCount & -kCount, 8);
    constexpr int kResults = kTaken / (K::kGated ? 2 : 1), kRounds = kCount / kTaken;  // In a MMA tile.
    static_assert(kTaken % (K::kSwap ? 4 : 8) == 0, "a round needs each gate's up");
#pragma unroll 1
    for (u32 round = 0; round < K::kMmaTiles * kRounds; ++round) {
      float results[kTaken] = {};
#pragma unroll
      for (int i = 0; i < kResults; ++i)
        results[first_sum_of<K>(i)] =
            evaluate_result(k, tile, sums, 0, i, round / kRounds, round % kRounds * kTaken);
      shift_down<kTaken>(sums.value);
      if constexpr (K::kHeldInput != 0) shift_down<kResults / 2>(sums.held);
#pragma unroll
      for (int i = 0; i < kTaken; ++i) sums.value[K::kMmaTiles - 1][kCount - kTaken + i] = results[i];
    }
  }
}

// A thread's i-th value of the output.
template <class K>
KJ_FN float result(const K& k, const Tile& tile, const Sums<K>& sums, int mma_tile, int i) {
  if constexpr (K::kLongExpression) {
    return sums.value[mma_tile][first_sum_of<K>(i)];
  } else {
    return evaluate_result(k, tile, sums, mma_tile, i, mma_tile, 0);
  }
}
