#pragma once

#include "gemm/cuda/gemm_wgmma_shared.cuh"

// A tile of tokens that lie anywhere in memory. Hopper's TMA cannot gather, so the producer's warp copies
// them with cp.async, eight lanes to a row, into the swizzle that TMA would give. Only the stage's barrier
// stands between these copies and wgmma, with no proxy fence, as in other libraries' cp.async mainloops.
//
// One warp cannot keep up with a tall tile, so K::kGatherWarps take eight rows each in turn.
template <class K>
class GatheredRows {
  using A = Factor<K, false>;
  static constexpr int kRows = A::kTile / K::kGatherWarps, kHeld = ceil_div(kRows, 32);
  static constexpr int kInCopy = 16 / sizeof(typename A::Code);

 public:
  KJ_FN GatheredRows(const K& k, const Tile& tile, u32 share) : share(share) {
#pragma unroll
    for (int i = 0; i < kHeld; ++i)
      sources[i] = A::source(k, tile.row<A>(in_tile(32 * i + threadIdx.x % 32)));
  }

  // With zeros past the end of K.
  KJ_FN void copy_codes(const K& k, int step, u32 stage) const {
    const u32 lane = threadIdx.x % 32, depth = k.a().shape[2], column = step * kDepth + lane % 8 * kInCopy;
    const int count = bytes_at(column, depth);
    const auto* from = k.a().at(0, 0, count > 0 ? column : 0);
    asm volatile("" : "+l"(from));  // Or each row's address takes two more instructions.
#pragma unroll
    for (int row = 0; row < kRows; row += 4) {
      const u32 source = __shfl_sync(kAllLanes, sources[row / 32], row % 32 + lane / 8);
      const u32 to = stage + in_tile(row / 8 * 8) * kDepth + swizzled<kDepth>(row % 8 * kDepth + lane * 16);
      const auto* own = from + u64(source) * u32(k.a().stride[1]);
      copy_async<16>(to, own, count);
      if constexpr (A::kStrips == 2) {
        const int more = bytes_at(column + A::kStripDepth, depth);
        copy_async<16>(to + A::kTile * kDepth, own + (more > 0 ? A::kStripDepth : 0), more);
      }
    }
  }

  KJ_FN void copy_scales(const K& k, const Tile& tile, int step,
                         StagedScales<K, A> (&parts)[K::kParts]) const {
#pragma unroll
    for (int i = 0; i < kHeld * K::kParts; ++i) {
      const int part = i / kHeld, row = i % kHeld * 32 + threadIdx.x % 32;
      if (row >= kRows) continue;
      copy_async<4>(shared_address(&parts[part].value[parts[part].shift(tile) + in_tile(row)]),
                    A::stored_scale(k, 0, sources[i % kHeld], step * K::kParts + part));
    }
  }

 private:
  // Of the 16 that begin at a column, those that lie within K.
  KJ_FN static int bytes_at(u32 column, u32 depth) {
    return depth % kDepth == 0 ? 16 : clamp<int>(depth - column, 0, kInCopy) * (16 / kInCopy);
  }

  KJ_FN u32 in_tile(u32 own_row) const { return (own_row / 8 * K::kGatherWarps + share) * 8 + own_row % 8; }

  const u32 share;
  u32 sources[kHeld];  // Of its own rows lane, lane + 32, and so on.
};
