#pragma once

#include "cuda/quantize_cast.cuh"

// Quantizes a tile both ways from one read. Each thread holds an 8x8 patch. The straight output takes the
// patch's rows as its lines and the flipped output its columns, so both see eight lines of eight values,
// and a line never crosses a block. All views are in x's orientation: k.flipped_q() runs down the columns.

template <class K>
struct Patch {
  static constexpr int kAcross = K::kTileCols / kPack;
  int row = threadIdx.x / kAcross * kPack, col = threadIdx.x % kAcross * kPack;  // In the tile.
  Pack<typename K::In> rows[kPack];

  // The tile lies `top` rows down its region.
  KJ_FN void load(const K& k, const Region& region, i64 top) {
    const auto x = k.x();
    const auto* first =
        x.at(region.batch.outer, region.batch.inner, region.row + top + row, region.col + col);
    const int rows_left = lesser<i64>(region.rows_in - top, K::kTileRows) - row;
#pragma unroll
    for (int r = 0; r < kPack; ++r) {
      rows[r] = load_pack<K::kLoadWidth>(first + r * x.stride[2], x.stride[3],
                                         r < rows_left ? int(region.cols_in) - col : 0);
    }
  }
};

// The blocks of one output within a tile, in shared memory: first their maxima, then their factors.
template <class K, bool kFlipped>
struct alignas(16) BlockTable {
  static constexpr int kRows = kFlipped ? K::kBlockCols : K::kBlockRows;
  static constexpr int kCols = kFlipped ? K::kBlockRows : K::kBlockCols;
  static constexpr int kDown = K::kTileRows / kRows, kAcross = K::kTileCols / kCols;
  static constexpr int kLinesPerBlock = K::kBlockRows < kPack ? K::kBlockRows : kPack;
  u32 slots[kDown * kAcross + 1];  // Those of a patch's lines are consecutive.

  KJ_FN u32& slot(const Patch<K>& patch, int line) {
    const u32 down = u32(patch.row) / kRows, across = u32(patch.col) / kCols;
    return (slots + (kFlipped ? down * kAcross + across : across * kDown + down))[line / kLinesPerBlock];
  }

  // The two tables start at opposite ends of the thread block, so that their work runs side by side.
  template <class Visit>
  KJ_FN void for_each_block(Visit visit) {
#pragma unroll 1
    for (u32 first = 0; first < kDown * kAcross; first += K::kThreads) {
      const u32 block = first + (kFlipped ? threadIdx.x ^ (K::kThreads / 2) : threadIdx.x);
      if (block < kDown * kAcross) visit(block);
    }
  }

  KJ_FN void clear() {
    for_each_block([&](u32 block) { slots[block] = 0; });
  }

  KJ_FN void observe(const Patch<K>& patch) {
    Pack<typename K::In> columns = patch.rows[0];
#pragma unroll
    for (int r = 1; r < kPack; ++r) keep_larger(columns, patch.rows[r]);
    float amax[kPack / kLinesPerBlock] = {};
#pragma unroll
    for (int line = 0; line < kPack; ++line) {
      float& own = amax[line / kLinesPerBlock];
      own = max_abs(own, kFlipped || kLinesPerBlock == kPack ? columns[line] : pack_amax(patch.rows[line]));
    }
    u32 followers = 0;
#pragma unroll
    for (int mask = 1; mask < 32; mask *= 2) {
      const bool same_block =
          mask < patch.kAcross ? mask * kPack < kCols : mask / patch.kAcross * kPack < kRows;
      if (!same_block) continue;
      followers |= mask;
#pragma unroll
      for (float& own : amax) own = fmaxf(own, __shfl_xor_sync(kAllLanes, own, mask));
    }
    if ((threadIdx.x & followers) != 0) return;
#pragma unroll
    for (int line = 0; line < kPack; line += kLinesPerBlock)
      atomicMax(&slot(patch, line), bits_of(amax[line / kLinesPerBlock]));
  }

  KJ_FN void settle(const K& k, const Region& region, const View<f32, 4>& scales) {
    const i64 blocks_down = K::kWholeColumns ? 1 : ceil_div(k.padded_rows(), kRows);
    const i64 blocks_across = ceil_div(k.padded_cols(), kCols);
    for_each_block([&](u32 block) {
      const Scaling scaling = scaling_for(k, float_of(slots[block]));
      slots[block] = bits_of(scaling.factor);
      const i64 down = region.down * kDown + (kFlipped ? block / kAcross : block % kDown);
      const i64 across = region.across * kAcross + (kFlipped ? block % kAcross : block / kDown);
      if (down < blocks_down && across < blocks_across) {
        store_scale(scales, region.batch, down, across, blocks_down, blocks_across, scaling.scale);
      }
    });
  }
};

template <class K, class Factors>
KJ_FN void store_straight(const K& k, const Region& region, const Patch<K>& patch, Factors factor) {
  const auto q = k.straight_q();
  auto* first = q.at(region.batch.outer, region.batch.inner, region.row + patch.row, region.col + patch.col);
#pragma unroll
  for (int r = 0; r < kPack; ++r) {
    const int count = patch.row + r < int(region.rows_out) ? int(region.cols_out) - patch.col : 0;
    store_pack<K::kStraightWidth>(first + r * q.stride[2], q.stride[3], count,
                                  Caster<K>(factor(r))([&](int i) { return patch.rows[r][i]; }));
  }
}

// Through shared memory, so that a warp's stores fill whole cache lines.
template <class K, class Factors>
KJ_FN void store_flipped(const K& k, const Region& region, i64 top, const Patch<K>& patch, Factors factor) {
  constexpr int kDown = K::kTileRows / kPack;
  __shared__ uint2 lines[K::kTileCols][kDown];
  // Swizzled over all banks, alike for the columns of one patch.
  const auto staged = [](u32 col, u32 row) {
    return &lines[col][(row / kPack) ^ (col / kPack * 16 / Patch<K>::kAcross)];
  };
#pragma unroll
  for (int c = 0; c < kPack; ++c) {
    const auto codes = Caster<K>(factor(c))([&](int i) { return patch.rows[i][c]; });
    staged(patch.col, patch.row)[c * kDown] = {codes.word[0], codes.word[1]};
  }
  __syncthreads();

  const auto q = k.flipped_q();
  const int row = threadIdx.x % kDown * kPack, col = threadIdx.x / kDown * kPack;
  const int rows_left = lesser<i64>(region.rows_out - top, K::kTileRows) - row;
  auto* to = q.at(region.batch.outer, region.batch.inner, region.row + top + row, region.col + col);
#pragma unroll(K::kFlippedWidth == kPack ? kPack : 1)
  for (int c = 0; c < kPack; ++c, to += q.stride[3]) {
    const uint2 codes = staged(col, row)[c * kDown];
    store_pack<K::kFlippedWidth>(to, q.stride[2], col + c < int(region.cols_out) ? rows_left : 0,
                                 {{codes.x, codes.y}});
  }
  __syncthreads();
}

// A region is one tile; or, where a scale covers a whole column, a strip of tiles that is read twice.
template <class K>
KJ_FN void quantize_tiles(const K& k) {
  __shared__ BlockTable<K, false> straight;
  __shared__ BlockTable<K, true> flipped;
  begin_after_predecessor();
  float tensor_factor = 0;
  if constexpr (K::kPerTensor) tensor_factor = tensor_scaling(k).factor;

#pragma unroll 1
  for (i64 index = blockIdx.x; index < k.regions(); index += gridDim.x) {
    const Region region = locate_region(k, index);
    const i64 last_top =
        K::kWholeColumns ? greater<i64>(region.rows_out - 1, 0) / K::kTileRows * K::kTileRows : 0;
    Patch<K> patch;
    patch.load(k, region, 0);

    if constexpr (!K::kPerTensor) {
      if constexpr (K::kHasStraight) straight.clear();
      flipped.clear();
      __syncthreads();
      if constexpr (K::kHasStraight) straight.observe(patch);
      for (i64 top = 0; top <= last_top; top += K::kTileRows) {
        if (top > 0) patch.load(k, region, top);
        flipped.observe(patch);
      }
      __syncthreads();
      if constexpr (K::kHasStraight) straight.settle(k, region, k.straight_scale());
      flipped.settle(k, region, k.flipped_scale());
      __syncthreads();
    }

    const auto factors = [&](auto& table) {
      return [&](int line) { return K::kPerTensor ? tensor_factor : float_of(table.slot(patch, line)); };
    };
    if constexpr (K::kHasStraight) store_straight(k, region, patch, factors(straight));
    for (i64 top = last_top; top >= 0; top -= K::kTileRows) {
      if (top < last_top) patch.load(k, region, top);
      store_flipped(k, region, top, patch, factors(flipped));
    }
  }
}
