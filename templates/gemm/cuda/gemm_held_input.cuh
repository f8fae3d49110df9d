#pragma once

#include "gemm/cuda/gemm_inputs.cuh"

// The input in slot K::kHeldInput, such as a residual, has 16 bits. It is loaded whole into Sums::held, so
// that its loads wait together: ahead of the mainloop if there are registers for that, and else at its end.
// Then it is arranged, after which word i has the elements for results 2i and 2i + 1. Past the edge they are
// any others.

// Pairs of neighbours in a row. A warp loads the eight by eight elements that go with one of its words.
template <class K>
KJ_FN void load_pairs(const auto& input, const Tile& tile, int mma_tile, u32 (&words)[Sums<K>::kHeld]) {
  const int down = threadIdx.x % 32 / 4, across = threadIdx.x % 4 * 2;
#pragma unroll
  for (int i = 0; i < Sums<K>::kHeld; ++i) {
    const int sum = first_sum_of<K>(2 * i);
    const int left = Sums<K>::left(mma_tile, sum) - down, right = Sums<K>::right(sum) - across;
    words[i] = input_at<u32>(input, tile, (K::kSwap ? right : left) + down,
                             column_of<K>(K::kSwap ? left : right) + across);
  }
}

// A quarter as many loads. Each of a row's four lanes takes one of four eights of columns.
template <class K>
KJ_FN void load_eights(const auto& input, const Tile& tile, int mma_tile, u32 (&words)[Sums<K>::kHeld]) {
#pragma unroll
  for (int i = 0; i < Sums<K>::kHeld / 4; ++i) {
    const auto eight =
        input_at<uint4>(input, tile, Sums<K>::left(mma_tile, 2 * i), i / 2 * 32 + threadIdx.x % 4 * 8);
    u32* to = &words[i / 2 * 8 + i % 2];
    to[0] = eight.x, to[2] = eight.y, to[4] = eight.z, to[6] = eight.w;
  }
}

template <class K>
KJ_FN void load_held_input(const K& k, const Tile& tile, Sums<K>& sums) {
  k.for_each_input([&](int slot, auto input, auto) {
    if (slot != K::kHeldInput) return;
#pragma unroll
    for (int mma_tile = 0; mma_tile < K::kMmaTiles; ++mma_tile) {
      if constexpr (K::kHoldsEights) {
        load_eights<K>(input, tile, mma_tile, sums.held[mma_tile]);
      } else {
        load_pairs<K>(input, tile, mma_tile, sums.held[mma_tile]);
      }
    }
  });
}

// For whole warps.
template <class K>
KJ_FN void arrange_held_input(Sums<K>& sums) {
#pragma unroll
  for (auto& words : sums.held) {
    if constexpr (K::kHoldsEights) {
#pragma unroll
      for (int i = 0; i < Sums<K>::kHeld / 4; ++i) {
        u32* at = &words[i / 2 * 8 + i % 2];
        trade(at[0], at[2], 1), trade(at[4], at[6], 1), trade(at[0], at[4], 2), trade(at[2], at[6], 2);
      }
    } else if constexpr (K::kSwap && K::kHeldInput != 0) {
#pragma unroll
      for (u32& word : words) word = transposed_matrix(word);
    }
  }
}

template <class T>
KJ_FN float held_element(const View<const T, 3>&, u32 word, int half) {
  if constexpr (sizeof(T) == 2) return widen(T{u16(word >> 16 * half)});
  return 0;
}
