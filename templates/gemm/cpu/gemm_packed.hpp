#pragma once

#include "gemm/gemm.hpp"

// What the four threads that hold a row would give the tensor cores, with the factors of their sums.

template <class K>
KJ_FN void unpack_bytes(const u8* unit, u32 row, int chunk, int thread, float (&weights)[kChunk]) {
  using Format = FormatOf<K>;
  const PackedRow<K> packed(row, thread);
  const int slice = chunk * K::kStepScales / kChunks;
  const u32 word = packed.words(unit).of[chunk];
  const auto scale = packed.scales(unit).of[slice];
  Widened bytes;
  float factor = Format::factor(scale);
  if constexpr (Format::kExponents) {
    const bool folds = Format::all_fold(packed.exponents(unit));
    bytes = Format::widen(word, folds ? scale : Format::kOne);
    if (folds) factor = 1;
  } else {
    bytes = Format::widen(word, K::kHasZeros ? packed.zeros(unit).of[slice] : kDefaultZero);
  }
  for (int i = 0; i < 4; ++i) {
    weights[4 * thread + i] = widen(e4m3{u8(bytes.low >> 8 * i)}) * factor;
    weights[4 * thread + i + 16] = widen(e4m3{u8(bytes.high >> 8 * i)}) * factor;
  }
}

template <class K>
KJ_FN void unpack_pairs(const u8* unit, u32 row, int chunk, int thread, float (&weights)[kChunk]) {
  PackedPairs<K> packed(row, thread);
  packed.read(unit);
  const Pairs pairs = packed.pairs(chunk);
  const float factor = packed.factor(chunk);
  for (int i = 0; i < 8; ++i)
    weights[i / 2 * 8 + 2 * thread + i % 2] = half_of<typename K::A>(pairs.of[i / 2], i % 2) * factor;
}

// The weights of one chunk of a row of b, but for the row's own scale.
template <class K>
KJ_FN void unpack_chunk(const K& k, u32 b_part, i64 batch, i64 row, i64 chunk, float (&weights)[kChunk]) {
  const u8* unit = k.packed(b_part).at(batch, chunk / kChunks, row / kUnitRows);
  for (int thread = 0; thread < 4; ++thread) {
    if constexpr (kWideTokens<K>) {
      unpack_pairs<K>(unit, row % kUnitRows, chunk % kChunks, thread, weights);
    } else {
      unpack_bytes<K>(unit, row % kUnitRows, chunk % kChunks, thread, weights);
    }
  }
}
