#pragma once

#include "pack4/formats.hpp"

// How packed 4-bit weights lie in memory. Users store these bytes, so a change here or in formats.hpp needs a
// new kPackingVersion.
//
// A matrix is [step, unit]: a step is 128 of K, and a unit is eight rows. What a tile needs for a step is
// then one run of memory, scales and all, which one bulk copy loads.

constexpr int kUnitRows = 8;
constexpr int kChunk = 32, kChunks = 4;  // Of K: what one FP8 wgmma multiplies, and how many make a step.

template <class T, int kCount>
struct alignas(kCount * sizeof(T)) Several {
  T of[kCount];
};

// Where one row's step lies in its unit, which holds the codes of all its rows, then their scales, and then
// any zeros. Packing::unit_bytes (compiler/ops/pack4/packing.cpp) mirrors the size.
template <class K>
class PackedRow {
 public:
  // What one of the four threads that hold a row in wgmma needs: a word for each chunk. That of thread t has
  // elements 4t to 4t + 3, and the four that lie 16 further on, unless the format has kInPairs.
  using Words = Several<u32, kChunks>;
  // A group that spans several of a step's K::kStepScales slices has its scale and zero in each.
  using Scales = Several<typename K::GroupScale, K::kStepScales>;
  using Zeros = Several<u8, K::kStepScales>;

  static constexpr u32 kScalesAt = kUnitRows * 4 * sizeof(Words);
  static constexpr u32 kZerosAt = kScalesAt + kUnitRows * sizeof(Scales);
  static constexpr u32 kUsedBytes = kZerosAt + (K::kHasZeros ? kUnitRows * sizeof(Zeros) : 0);
  static constexpr u32 kUnitBytes = (kUsedBytes + 15) / 16 * 16;

  // `row` counts from the first one of the `units` that the functions below get.
  KJ_FN explicit PackedRow(u32 row = 0, u32 thread = 0) {
    const u32 unit = row / kUnitRows * kUnitBytes;
    words_at = unit + (row % kUnitRows * 4 + thread) * sizeof(Words);
    scales_at = unit + kScalesAt + row % kUnitRows * sizeof(Scales);
    zeros_at = unit + kZerosAt + row % kUnitRows * sizeof(Zeros);
  }

  KJ_FN Words& words(const u8* units) const { return *(Words*)(units + words_at); }
  KJ_FN Scales& scales(const u8* units) const { return *(Scales*)(units + scales_at); }
  KJ_FN Zeros& zeros(const u8* units) const { return *(Zeros*)(units + zeros_at); }
  // The four scales of a format with kExponents.
  KJ_FN u32 exponents(const u8* units) const { return *(const u32*)(units + scales_at); }

  // Or the compiler may work the offsets out again in each round of a loop.
  KJ_FN void pin() {
#ifdef __CUDACC__
    asm volatile("" : "+r"(words_at), "+r"(scales_at));
#endif
  }

 private:
  u32 words_at, scales_at, zeros_at;
};

// One thread's share of a row's step, for tokens of the 16-bit type K::A. With K::kFastAccum the groups'
// scales fold into the weights. Otherwise they are factors of the sums.
template <class K>
class PackedPairs {
  using Row = PackedRow<K>;
  using Format = FormatOf<K>;
  using T = typename K::A;

 public:
  static constexpr int kSlices = K::kStepScales;

  KJ_FN PackedPairs(u32 row, u32 thread)
      : first_at(row, Format::kInPairs ? thread : thread / 2),
        second_at(row, 2 + thread / 2),
        half(thread % 2) {
    first_at.pin();
    if (!Format::kInPairs) second_at.pin();
  }

  KJ_FN void read(const u8* units) {
    first = first_at.words(units), second = second_at.words(units), scales = first_at.scales(units);
    if constexpr (K::kHasZeros) zeros = first_at.zeros(units);
  }

  KJ_FN Pairs pairs(int chunk) const {
    const u32 zero = K::kHasZeros ? zeros.of[chunk * kSlices / kChunks] : kDefaultZero;
    Pairs pairs = Format::template pairs<T>({first.of[chunk], second.of[chunk], half}, zero);
    if constexpr (K::kFastAccum) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int slice = (chunk * 4 + j) * kSlices / (kChunks * 4);
        pairs.of[j] = pair_product<T>(pairs.of[j], Format::template scale_pair<T>(scales.of, slice));
      }
    }
    return pairs;
  }

  KJ_FN float factor([[maybe_unused]] int chunk) const {
    if constexpr (K::kFastAccum) {
      return 1;
    } else {
      return Format::factor(scales.of[chunk * kSlices / kChunks]);
    }
  }

 private:
  Row first_at, second_at;
  const u32 half;
  typename Row::Words first, second;
  typename Row::Scales scales;
  typename Row::Zeros zeros;
};
