#pragma once

#include "gemm/cuda/gemm_epilogue.cuh"

// The GEMM for any strides and any GPU from sm_89 on: one warpgroup, mma.sync, and a ring of stages that all
// threads fill. Tiles have the swizzle of the wgmma kernel's, and it shares that kernel's scaling and stores.

template <class K>
struct MmaShared {
  struct {
    u8 left[Left<K>::kTile * kDepth], right[Right<K>::kTile * kDepth];
  } stages[K::kStages];
  StageOfScales<K, Left<K>> left_scales[K::kStages];
  StageOfScales<K, Right<K>> right_scales[K::kStages];
  typename OuterTerms<K>::Exchange exchange;
};

// Zeros past the end of K. Rows past the end repeat the last one, and their sums are never stored.
template <class K, class Side>
KJ_FN void fetch_tile(const K& k, const Tile& tile, int step, u8* to) {
  constexpr int kWidth = Side::kIsB ? K::kWidthB : K::kWidthA;
  constexpr int kPiece = greater(kWidth, 4), kAcross = kDepth / kPiece;
  const auto codes = Side::codes(k, tile.b_part_of<Side>(0));
  const bool rows_adjacent = codes.stride[1] == 1 && codes.stride[2] != 1;  // Then lanes go down the rows.
#pragma unroll 2
  for (u32 piece = threadIdx.x; piece < Side::kTile * kAcross; piece += K::kThreads) {
    const int row = rows_adjacent ? piece % Side::kTile : piece / kAcross;
    const int col = (rows_adjacent ? piece / Side::kTile : piece % kAcross) * kPiece;
    const int count = clamp(int(codes.shape[2]) - step * kDepth - col, 0, kPiece);
    const int source = Side::source(k, tile.row<Side>(row));
    const auto own = Side::kPaired ? Side::codes(k, tile.b_part_of<Side>(row)) : codes;
    const auto* from = own.at(tile.batch, source, count > 0 ? step * kDepth + col : 0);
    u8* place = to + swizzled<kDepth>(row * kDepth + col);
    if constexpr (kWidth >= 4) {
      copy_async<kPiece>(shared_address(place), from, count);
    } else {
      u32 word = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) word |= i < count ? from[i * own.stride[2]].bits << 8 * i : 0;
      *reinterpret_cast<u32*>(place) = word;
    }
  }
}

KJ_FN u32 address_in(const u8* tile, int row, int col) {
  return shared_address(tile) + swizzled<kDepth>(row * kDepth + col);
}

template <class K>
KJ_FN void multiply_part(const u8* left, const u8* right, int part, Sums<K>& partial) {
  constexpr bool kNarrow = K::kParts == 4;  // Then a part is one half of the 64 columns that are loaded.
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int col = (kNarrow ? part & ~1 : part) * kDepth / K::kParts; col < (part + 1) * kDepth / K::kParts;
       col += 64) {
    u32 lefts[K::kMmaTiles][2][4];
#pragma unroll
    for (int i = 0; i < 2 * K::kMmaTiles; ++i) {
      load_matrices(lefts[i / 2][i % 2], address_in(left, i / 2 * 64 + threadIdx.x / 32 * 16 + lane % 16,
                                                    col + i % 2 * 32 + lane / 16 * 16));
    }
#pragma unroll
    for (int row = 0; row < Right<K>::kTile; row += 8) {
      u32 rights[4];
      load_matrices(rights, address_in(right, row + lane % 8, col + lane / 8 * 16));
#pragma unroll
      for (int i = 0; i < 2 * K::kMmaTiles; ++i) {
        if (kNarrow && i % 2 != part % 2) continue;
        K::mma(&partial.value[i / 2][row / 2], lefts[i / 2][i % 2], &rights[i % 2 * 2]);
      }
    }
  }
}

template <class K>
KJ_FN void gemm_mma(const K& k) {
  auto& shared = shared_as<MmaShared<K>, K::kSharedBytes>();
  begin_after_predecessor(k);
  TileOrder<K> order(k);
  Tile tile;
  for (u32 index = blockIdx.x; order.find(k, index, tile); index += gridDim.x) {
    const auto [first, end] = Cluster<K>::steps_of(k, tile.batch);
    const OuterTerms<K> terms(k, tile);
    Sums<K> sums;
    sums.clear();
    // The first rounds only fetch. Each commits one group of copies, empty or not, so that counting them
    // works.
#pragma unroll 1
    for (int step = first + 1 - K::kStages; step < end; ++step) {
      asm volatile("cp.async.wait_group %0;" ::"n"(K::kStages - 2) : "memory");
      __syncthreads();  // This step has landed, and nobody still reads the one before.
      if (const int ahead = step + K::kStages - 1; ahead < end) {
        const int stage = ahead % K::kStages;
        fetch_tile<K, Left<K>>(k, tile, ahead, shared.stages[stage].left);
        fetch_tile<K, Right<K>>(k, tile, ahead, shared.stages[stage].right);
        if (Left<K>::kBlockScaled) fetch_scales<K::kThreads>(k, tile, ahead, shared.left_scales[stage]);
        if (Right<K>::kBlockScaled) fetch_scales<K::kThreads>(k, tile, ahead, shared.right_scales[stage]);
      }
      asm volatile("cp.async.commit_group;" ::: "memory");
      if (step < first) continue;

      const int stage = step % K::kStages;
#pragma unroll(K::kParts == 4 ? 2 : 1)  // So that the half that a narrow part takes is a constant.
      for (int part = 0; part < K::kParts; ++part) {
        Sums<K> partial;
        partial.clear();
        multiply_part(shared.stages[stage].left, shared.stages[stage].right, part, partial);
        const StepScales<K> scales(tile, shared.left_scales[stage], shared.right_scales[stage], part);
#pragma unroll
        for (int mma_tile = 0; mma_tile < K::kMmaTiles; ++mma_tile)
          scales.promote(sums, mma_tile, partial.value[mma_tile]);
      }
    }
    terms.share(shared.exchange);
    terms.apply(sums, shared.exchange);
    evaluate_long_expression(k, tile, sums);
#pragma unroll
    for (int mma_tile = 0; mma_tile < K::kMmaTiles; ++mma_tile) store_mma_tile(k, tile, sums, mma_tile);
  }
}
