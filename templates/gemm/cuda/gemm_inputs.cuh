#pragma once

#include "base/cuda/pack.cuh"
#include "gemm/cuda/gemm_sums.cuh"

// How an epilogue's inputs reach the threads that hold their sums.

// Where a thread's i-th result begins among its sums. Under a gated epilogue that is the gate's.
template <class K>
KJ_FN constexpr int first_sum_of(int i) {
  return K::kGated ? 2 * i - i % (K::kSwap ? 2 : 4) : i;
}

// Within a tile: the column of the output that a row of b goes into.
template <class K>
KJ_FN int column_of(u32 b_row) {
  return K::kGated ? b_row / 16 * 8 + b_row % 8 : b_row;
}

// The elements of an epilogue's input from a place in the tile on, or past the edge any others.
template <class Run, class T>
KJ_FN Run input_at(const View<const T, 3>& input, const Tile& tile, int row, int column) {
  row = lesser<int>(tile.m + row, input.shape[1] - 1);
  column = lesser<int>(tile.n + column, input.shape[2] - int(sizeof(Run) / sizeof(T)));
  return *reinterpret_cast<const Run*>(input.at(tile.batch, row, column));
}

// The element that goes with sum `i`. Neighbours in a row ask for the same pair, which the compiler then
// loads once.
template <class K, int kWidth, class T>
KJ_FN float input_for(const View<const T, 3>& input, const Tile& tile, int mma_tile, int i) {
  constexpr int kRun = K::kSwap ? 1 : lesser(kWidth, 2);
  struct alignas(kRun * sizeof(T)) Run {
    T element[kRun];
  };
  const int left = Sums<K>::left(mma_tile, i), right = Sums<K>::right(i - i % kRun);
  const Run run = input_at<Run>(input, tile, K::kSwap ? right : left, column_of<K>(K::kSwap ? left : right));
  return widen(run.element[i % kRun]);
}

// By a warp, with each step of a tile. All SMs reach the end of their tiles together, and if they asked
// memory for the inputs at any one time, the operands would wait behind those for microseconds.
template <class K>
KJ_FN void prefetch_inputs(const K& k, const Tile& tile, int step, int steps) {
  k.for_each_input([&](int slot, auto input, auto) {
    if (slot == K::kHeldInput && K::kHoldsEarly) return;
    constexpr u32 kRun = 64 / sizeof *input.data, kAcross = ceil_div(kTileColumns<K>, kRun);
    const int count = (input.stride[1] == 0 ? 1 : lesser(K::kTileM, tile.m_end - tile.m)) * int(kAcross);
#pragma unroll 1
    for (int i = step * 32 + threadIdx.x % 32; i < count; i += steps * 32) {
      const int column = lesser<int>(tile.n + i % kAcross * kRun, tile.n_end - 1);
      prefetch(input.at(tile.batch, tile.m + i / kAcross, column));
    }
  });
}
