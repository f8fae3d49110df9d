#pragma once

#include "gemm/gemm.hpp"
#include "pack4/widen.hpp"

// The weights of one chunk of a row of b, but for the row's own scale. They are widened as on the GPU.
template <class K>
KJ_FN void unpack_chunk(const K& k, u32 b_part, i64 batch, i64 row, i64 chunk, float (&weights)[kChunk]) {
  const u8* unit = k.packed(b_part).at(batch, chunk / kChunks, row / kUnitRows);
  const int c = chunk % kChunks, slice = c * K::kStepScales / kChunks;
  for (int thread = 0; thread < 4; ++thread) {
    const PackedRow<K> packed(row % kUnitRows, thread);
    const u32 word = packed.words(unit).of[c];
    const auto scale = packed.scales(unit).of[slice];
    Widened bytes;
    float factor;
    if constexpr (K::kPacking == Packing::mxfp4) {
      const bool folds = Mxfp4::all_fold(packed.exponents(unit));
      bytes = Mxfp4::widen(word, folds ? scale : Mxfp4::kOne);
      factor = folds ? 1 : Mxfp4::factor(scale);
    } else {
      bytes = Int4::widen(word, K::kHasZeros ? packed.zeros(unit).of[slice] : Int4::kDefaultZero);
      factor = widen(scale);
    }
    for (int i = 0; i < 4; ++i) {
      weights[4 * thread + i] = widen(e4m3{u8(bytes.low >> 8 * i)}) * factor;
      weights[4 * thread + i + 16] = widen(e4m3{u8(bytes.high >> 8 * i)}) * factor;
    }
  }
}
