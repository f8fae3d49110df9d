#pragma once

#include "base/cuda/shared_memory.cuh"
#include "quantize/cuda/quantize_input.cuh"
#include "quantize/quantize.hpp"

// A tile of x in shared memory, to be read eight elements at a time along its rows or down its columns.
template <class K>
struct StagedTile {
  using In = typename K::In;
  static constexpr u32 kPitch = K::kTileCols * sizeof(In);
  static constexpr u32 kAbreast = 4 / sizeof(In);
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

  KJ_FN void put(u32 row, u32 col, const Pack<In>& pack) {
#pragma unroll
    for (int w = 0; w < pack.kWords; w += 4) {
      const u32* word = &pack.word[w];
      *reinterpret_cast<uint4*>(bytes + (offset(row, col) ^ 4 * w)) = {word[0], word[1], word[2], word[3]};
    }
  }

  // Eight rows of the kAbreast columns that share a word.
  struct Columns {
    u32 word[kPack];
  };

  // `row` is a multiple of 8, and `col` of kAbreast. The swizzle reaches across rows that are shorter than
  // 128 bytes.
  KJ_FN Columns down(u32 row, u32 col) const {
    const u32 first = offset(row, col);
    Columns columns;
#pragma unroll
    for (int i = 0; i < kPack; ++i)
      columns.word[i] =
          *reinterpret_cast<const u32*>(bytes + (first ^ i * kPitch % 128) + i * kPitch / 128 * 128);
    return columns;
  }

  static KJ_FN float element(u32 word, u32 col) {
    if constexpr (kSame<In, bf16>) return float_of(__byte_perm(word, 0, col % 2 ? 0x3244 : 0x1044));
    return Pack<In>{word >> col % kAbreast * 16}[0];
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
    constexpr bool kAsync = kBytes >= 4 && !K::kHasPrologue;  // cp.async moves no less, and only copies.
    constexpr u32 kWidth = kAsync ? K::kLoadWidth : kPack;
    constexpr u32 kAcross = K::kTileCols / kWidth, kStep = K::kThreads / kAcross;
    const u32 first_row = threadIdx.x / kAcross, col = threadIdx.x % kAcross * kWidth;
    const int rows = clamp<i64>(region.rows_in - top, 0, K::kTileRows), cols = int(region.cols_in) - int(col);
    const auto x = k.x();
    const In* from = region.at(x, top + first_row, col) + region.x_offset;

    __syncthreads();
#pragma unroll 1
    for (int above = 0; above < K::kTileRows; above += kStep, from += kStep * x.stride[2]) {
      const int row = above + first_row;
      if constexpr (kAsync) {
        copy_async<kBytes>(shared_address(bytes + offset(row, col)), from,
                           row < rows && cols > 0 ? kBytes : 0);
      } else {
        Input<K> input;
        const int count = row < rows ? cols : 0;
        input.load(k, from, count);
        put(row, col, input.values(k, region, top + row, col, count));
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
  }
};
