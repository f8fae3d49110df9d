#pragma once

#include "gemm/gemm.hpp"

// The weights of one chunk of a row of b, but for the row's own scale. They are widened as on the GPU.
template <class K>
KJ_FN void unpack_chunk(const K& k, u32 b_part, i64 batch, i64 row, i64 chunk, float (&weights)[kChunk]) {
  using Format = FormatOf<K>;
  const u8* unit = k.packed(b_part).at(batch, chunk / kChunks, row / kUnitRows);
  const int c = chunk % kChunks, slice = c * K::kStepScales / kChunks;
  for (int thread = 0; thread < 4; ++thread) {
    const PackedRow<K> packed(row % kUnitRows, thread);
    const u32 word = packed.words(unit).of[c];
    const auto scale = packed.scales(unit).of[slice];
    Widened bytes;
    float factor;
    if constexpr (Format::kExponents) {
      const bool folds = Format::all_fold(packed.exponents(unit));
      bytes = Format::widen(word, folds ? scale : Format::kOne);
      factor = folds ? 1 : Format::factor(scale);
    } else {
      bytes = Format::widen(word, K::kHasZeros ? packed.zeros(unit).of[slice] : Format::kDefaultZero);
      factor = Format::factor(scale);
    }
    for (int i = 0; i < 4; ++i) {
      weights[4 * thread + i] = widen(e4m3{u8(bytes.low >> 8 * i)}) * factor;
      weights[4 * thread + i + 16] = widen(e4m3{u8(bytes.high >> 8 * i)}) * factor;
    }
  }
}
