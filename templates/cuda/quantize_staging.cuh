#pragma once

#include "common/quantize.hpp"
#include "cuda/pack.cuh"
#include "cuda/shared_memory.cuh"

// A tile of x in shared memory, to be read eight elements at a time along its rows or down its columns.
template <class K>
struct Tile {
  using In = typename K::In;
  static constexpr u32 kPitch = K::kTileCols * sizeof(In);
  alignas(128) u8 bytes[K::kTileRows * kPitch];

  // Each band of eight rows has a swizzle of its own, so that lanes that divide a column among them spread
  // over the banks, while the elements that one lane takes lie at fixed distances.
  static KJ_FN u32 offset(u32 row, u32 col) {
    return (row * kPitch + col * u32(sizeof(In))) ^ row / 8 % 8 * 16;
  }

  // `col` is a multiple of 8.
  KJ_FN Pack<In> along(u32 row, u32 col) const {
    const uint4 a = *reinterpret_cast<const uint4*>(bytes + offset(row, col));
    if constexpr (sizeof(In) == 2) {
      return {a.x, a.y, a.z, a.w};
    } else {
      const uint4 b = *reinterpret_cast<const uint4*>(bytes + (offset(row, col) ^ 16));
      return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    }
  }

  // `row` is a multiple of 8. The swizzle reaches across rows that are shorter than 128 bytes.
  KJ_FN Pack<f32> down(u32 row, u32 col) const {
    const u32 first = offset(row, col);
    Pack<f32> values;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const u8* element = bytes + (first ^ i * kPitch % 128) + i * kPitch / 128 * 128;
      values.word[i] = bits_of(widen(*reinterpret_cast<const In*>(element)));
    }
    return values;
  }

  // This thread's share of the largest magnitude.
  KJ_FN float amax() const {
    Pack<In> largest{};
#pragma unroll 1
    for (u32 i = threadIdx.x * kPack; i < K::kTileRows * K::kTileCols; i += K::kThreads * kPack) {
      keep_larger(largest, along(i / K::kTileCols, i % K::kTileCols));
    }
    return pack_amax(largest);
  }

  // Takes the tile that lies `top` rows down the region, with zeros where x ends. For every thread of the
  // block; it has a barrier on either side.
  KJ_FN void load(const K& k, const Region& region, i64 top) {
    constexpr int kBytes = K::kLoadWidth * sizeof(In);
    constexpr bool kAsync = kBytes >= 4;  // The least that cp.async moves.
    constexpr u32 kWidth = kAsync ? K::kLoadWidth : kPack;
    constexpr u32 kAcross = K::kTileCols / kWidth, kStep = K::kThreads / kAcross;
    const u32 first_row = threadIdx.x / kAcross, col = threadIdx.x % kAcross * kWidth;
    const int rows = clamp<i64>(region.rows_in - top, 0, K::kTileRows), cols = int(region.cols_in) - int(col);
    const auto x = k.x();
    const In* from =
        x.at(region.batch.outer, region.batch.inner, region.row + top + first_row, region.col + col);

    __syncthreads();
#pragma unroll 1
    for (int above = 0; above < K::kTileRows; above += kStep, from += kStep * x.stride[2]) {
      const int row = above + first_row;
      u8* to = bytes + offset(row, col);
      if constexpr (kAsync) {
        copy_async<kBytes>(shared_address(to), from, row < rows && cols > 0 ? kBytes : 0);
      } else {
        const Pack<In> pack = load_pack<1>(from, x.stride[3], row < rows ? cols : 0);
        *reinterpret_cast<uint4*>(to) = {pack.word[0], pack.word[1], pack.word[2], pack.word[3]};
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
  }
};
