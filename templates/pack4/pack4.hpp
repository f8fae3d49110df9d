#pragma once

#include "pack4/packed.hpp"

// Packs one row of [batch, rows, K / 2] codes. Rows and chunks past the end are packed as zeros.
template <class K>
class RowPacker {
 public:
  KJ_FN RowPacker(const K& k, i64 index)
      : k(k), row(peel(index, k.packed().shape[2] * kUnitRows)), batch(index) {}

  KJ_FN void run() const {
    const Shift shift = find_shift();
    bool valid = !shift.has_nan;
    for (i64 step = 0; step < k.packed().shape[1]; ++step) {
      u8* unit = k.packed().at(batch, step, row / kUnitRows);
      // There is a byte of padding for each row, or none.
      if (Row::kUnitBytes != Row::kUsedBytes) unit[Row::kUsedBytes + row % kUnitRows] = 0;
      for (int c = 0; c < kChunks; ++c) {
        const i64 chunk = step * kChunks + c;
        for (int thread = 0; thread < 4; ++thread)
          Row(row % kUnitRows, thread).words(unit).of[c] = word(chunk, thread);
        if (c % (kChunks * kChunkRuns / K::kStepScales) == 0)
          valid &= pack_terms(unit, c, chunk * kChunkRuns, shift.by);
        if constexpr (kChunkRuns == 2) valid &= pack_terms(unit, c, chunk * 2 + 1, shift.by);
      }
    }
    if (row >= k.codes().shape[1]) return;
    float scale;
    if constexpr (Format::kExponents) {
      scale = Format::factor(Format::kOne + shift.by);
    } else if constexpr (K::kHasTensorScale) {
      scale = *k.tensor_scale().at(batch);
    } else {
      scale = Format::kRowScale;
    }
    *k.packed_scale().at(batch, row) = valid ? scale : float_of(0x7fffffff);
  }

 private:
  using Row = PackedRow<K>;
  using Format = FormatOf<K>;
  // A run is a chunk, or a group if that is shorter. K is whole runs.
  static constexpr int kRun = lesser(K::kGroup, kChunk), kChunkRuns = kChunk / kRun;

  // What leaves each of a row's exponents for the row's own scale.
  struct Shift {
    int by;
    bool has_nan;
  };

  KJ_FN i64 runs() const { return row < k.codes().shape[1] ? k.codes().shape[2] / (kRun / 2) : 0; }

  KJ_FN u32 word(i64 chunk, int thread) const {
    u32 word = 0;
    for (int i = 0; i < 8 && chunk * kChunkRuns + i / 4 % kChunkRuns < runs(); ++i) {
      const int element = Format::kInPairs ? i / 2 * 8 + thread * 2 + i % 2 : i / 4 * 16 + thread * 4 + i % 4;
      const i64 column = chunk * kChunk + element;
      u32 code = *k.codes().at(batch, row, column / 2) >> element % 2 * 4 & 15;
      if constexpr (Format::kRecodes)
        code = Format::recode(code, *k.scales().at(batch, row, column / K::kGroup));
      word |= Format::place(code, i);
    }
    return word;
  }

  // Checkpoints give a group of zeros any scale, often the least. It must not count.
  KJ_FN bool is_zero(i64 chunk) const {
    u32 all = 0;
    for (int i = 0; i < kChunk / 2 && chunk < runs(); ++i)
      all |= *k.codes().at(batch, row, chunk * (kChunk / 2) + i);
    return (all & 0x77) == 0;
  }

  KJ_FN Shift find_shift() const {
    if constexpr (Format::kExponents) {
      int least = Format::kNan, most = 0;
      bool has_nan = false;
      for (i64 chunk = 0; chunk < runs(); ++chunk) {
        const int scale = *k.scales().at(batch, row, chunk);
        has_nan |= scale == Format::kNan;
        if (!is_zero(chunk)) least = lesser(least, scale), most = greater(most, scale);
      }
      // No exponent may fall below 0.
      return {least > most ? 0 : lesser<int>(most - Format::kMostFolded, least), has_nan};
    } else {
      return {};
    }
  }

  // The scale and zero of the slice that begins with `run`, in chunk `c`. False if the zero is too large, or
  // the stored scale cannot be NaN as it should.
  KJ_FN bool pack_terms(u8* unit, int c, i64 run, int shift) const {
    const Row to(row % kUnitRows);
    const int slice = c * K::kStepScales / kChunks + run % kChunkRuns;
    const i64 group = run / (K::kGroup / kRun);
    auto& scale = to.scales(unit).of[slice];
    if constexpr (Format::kExponents) {
      scale = is_zero(run) ? Format::kMostFolded : *k.scales().at(batch, row, group) - shift;
    } else {
      scale = run < runs() ? *k.scales().at(batch, row, group) : typename K::GroupScale{};
    }
    if constexpr (Format::kRecodes) {
      const float value = widen(scale);
      scale = Format::recode(value == value ? scale : typename K::GroupScale{});
      return value == value;
    } else if constexpr (K::kHasZeros) {
      const u32 zero = run < runs() ? *k.zeros().at(batch, row, group) : 0;
      to.zeros(unit).of[slice] = lesser(zero, kLargestZero);
      return zero <= kLargestZero;
    }
    return true;
  }

  const K& k;
  const i64 row, batch;
};
