#pragma once

#include "base/functions.hpp"
#include "base/k_groups.hpp"
#include "pack4/packed.hpp"

// What every GEMM kernel shares. Views are [batch, rows, columns]; a stacked group counts as a batch along
// which a and out have stride 0.

// Of K, in one step. The sum moves to float32 after each of its K::kParts parts: one, unless block scales
// change within a step.
constexpr int kDepth = 128;

// Tokens are FP8, or have 16 bits and no scales. The tensor cores then take the weights in that type too.
template <class K>
constexpr bool kWideTokens = sizeof(typename K::A) == 2;

enum class Groups { none, stacked, masked };

// Of the output. Under a gated epilogue each column takes two rows of b: its gate, and half of b further on
// its up.
template <class K>
constexpr int kTileColumns = K::kGated ? K::kTileN / 2 : K::kTileN;

// b may be K::kWeightParts matrices, whose views take the number of one: a `b_part`, where a plain `part` is
// one of a step. Under a gated epilogue they are gate and up. Otherwise they lie side by side in the output.
template <class K>
constexpr bool kPairedParts = K::kWeightParts > 1 && K::kGated;
template <class K>
constexpr bool kHasSeams = K::kWeightParts > 1 && !K::kGated;

// Among the output's columns: where a tile begins, and where its part ends. No tile lies across a seam.
struct TileColumns {
  int first, end;
};

template <class K>
KJ_FN i64 tiles_across(const K& k) {
  if constexpr (!kHasSeams<K>) return ceil_div(k.out().shape[2], kTileColumns<K>);
  i64 tiles = 0;
#pragma unroll
  for (u32 b_part = 0; b_part < K::kWeightParts; ++b_part) tiles += ceil_div(k.b(b_part).shape[1], K::kTileN);
  return tiles;
}

// Tiles past the last one belong to the last part.
template <class K>
KJ_FN TileColumns tile_columns(const K& k, int index) {
  if constexpr (!kHasSeams<K>) return {index * kTileColumns<K>, int(k.out().shape[2])};
  TileColumns columns{};
  int seam = 0;
#pragma unroll
  for (u32 b_part = 0; b_part < K::kWeightParts; ++b_part) {
    const int rows = k.b(b_part).shape[1];
    if (b_part == 0 || index >= 0) columns = {seam + index * K::kTileN, seam + rows};
    index -= ceil_div(rows, K::kTileN), seam += rows;
  }
  return columns;
}

template <class K>
KJ_FN bool has_bias(u32 b_part) {
  return K::kBiasedParts == (1 << K::kWeightParts) - 1 || (K::kBiasedParts >> b_part & 1) != 0;
}

KJ_FN float scale_value(float scale) { return scale; }
// e8m0: 2^(exponent - 127), or NaN for 255, whose bits below are those of infinity.
KJ_FN float scale_value(u8 exponent) {
  const float power = float_of(greater(u32(exponent) << 23, 0x400000U));
  return fused(power, 0, power);
}

// a (the tokens) or b (the weights), so that code for one serves the other.
template <class K, bool kB>
struct Factor {
  using Code = Select<kB, typename K::B, typename K::A>;
  static constexpr bool kIsB = kB;
  static constexpr bool kScaled = sizeof(Code) == 1;
  // Of a step in shared memory. Each strip has 128 bytes of all the tile's rows.
  static constexpr int kStrips = sizeof(Code), kStripDepth = kDepth / kStrips;
  static constexpr bool kGated = kB && K::kGated;
  static constexpr u32 kWeightParts = kB ? K::kWeightParts : 1;
  static constexpr bool kPaired = kB && kPairedParts<K>;
  // Then `codes` only has their shape, and the scales here are those of whole rows. k.packed() has the rest.
  static constexpr bool kPacked = kB && K::kPacking != Packing::none;
  // Then `codes` has the shape that the product sees, and a row lies in memory at its `source`.
  static constexpr bool kGathered = !kB && K::kGathers;
  static constexpr int kTile = kB ? K::kTileN : K::kTileM;
  // Rows that share a scale, and parts of steps that do; 0 means all of them.
  static constexpr int kScaleRows = kB ? K::kScaleRowsB : K::kScaleRowsA;
  static constexpr int kScaleParts = kB ? K::kScalePartsB : K::kScalePartsA;
  static constexpr bool kBlockScaled = kScaleParts != 0;
  // Then its scales are e8m0, one for each of a step's four parts, and a row has those in one aligned word.
  static constexpr bool kExponents = kB && K::kExponentsB;

  struct WeightPart {
    u32 b_part;
    int seam;  // The column at which it begins.
  };

  // That makes a column of the output.
  KJ_FN static WeightPart weight_part_at([[maybe_unused]] int column) {
    if constexpr (kB && kHasSeams<K>) {
      if (kWeightParts > 3 && column >= K::kSeam3) return {3, K::kSeam3};
      if (kWeightParts > 2 && column >= K::kSeam2) return {2, K::kSeam2};
      if (column >= K::kSeam1) return {1, K::kSeam1};
    }
    return {0, 0};
  }

  KJ_FN static auto codes(const K& k, [[maybe_unused]] u32 b_part = 0) {
    if constexpr (kB) {
      return k.b(b_part);
    } else {
      return k.a();
    }
  }

  KJ_FN static auto scales([[maybe_unused]] const K& k, [[maybe_unused]] u32 b_part = 0) {
    if constexpr (!kScaled) {
      return View<const f32, 3>{};
    } else if constexpr (kB) {
      return k.b_scale(b_part);
    } else {
      return k.a_scale();
    }
  }

  // The scale that covers all of a row's K, or 1.
  KJ_FN static float row_scale(const K& k, u32 batch, u32 row, u32 b_part = 0) {
    if constexpr (!kScaled || kBlockScaled) {
      return 1;
    } else if constexpr (kPacked && kWideTokens<K>) {
      return *scale(k, batch, row, 0, b_part) * FormatOf<K>::kPairScale;
    } else {
      return *scale(k, batch, row, 0, b_part);
    }
  }

  KJ_FN static u32 source(const K& k, u32 row) {
    if constexpr (kGathered) return *k.sources().at(row);
    return row;
  }

  KJ_FN static auto scale(const K& k, u32 batch, u32 row, u32 part, u32 b_part = 0) {
    return stored_scale(k, batch, source(k, row), part, b_part);
  }

  KJ_FN static auto stored_scale(const K& k, u32 batch, u32 row, u32 part, u32 b_part = 0) {
    // The last step's later parts may lie past K, where there is no scale.
    if (K::kParts > 1) part = lesser<u32>(part, (k.a().shape[2] - 1) / (kDepth / K::kParts));
    return scales(k, b_part).at(batch, row / greater(kScaleRows, 1),
                                kBlockScaled ? part / greater(kScaleParts, 1) : 0);
  }
};

// The rows that a group's entry asks for. Whatever the entry holds, they fit in `a`.
template <class K>
KJ_FN int rows_of_group(const K& k, i64 group) {
  auto count = *k.counts().at(group);
  return clamp<decltype(count)>(count, 0, k.a().shape[1]);
}

struct Steps {
  int first, end;
};

// With K::kDividesK each batch sums the slots of one group.
template <class K>
KJ_FN Steps steps_of_group(const K& k, i64 batch) {
  static_assert(kSlot == kDepth);
  const KGroup group = k_group(k.k_ends(), batch, k.a().shape[2]);
  const i64 end = lesser(group.first_slot + ceil_div(group.size, kSlot), ceil_div(k.a().shape[2], kDepth));
  return {int(lesser(group.first_slot, end)), int(end)};
}

// Of all stacked groups, for a quantize that follows and must not read the rows past them.
template <class K>
KJ_FN void store_total_rows(const K& k) {
  i64 total = 0;
  for (i64 group = 0; group < k.counts().shape[0]; ++group) total += rows_of_group(k, group);
  *k.total_rows().data = total;
}

// Scales that cover all of K, and the bias. One order for every kernel, whichever way round it holds a and b.
template <class K>
KJ_FN float finish(float sum, float a_scale, float b_scale, float bias) {
  // A packed row's scale reaches the ends of float32's range, where the sum times it alone might not fit.
  if (Factor<K, true>::kPacked && !Factor<K, false>::kBlockScaled) return fused(sum, a_scale * b_scale, bias);
  if (!Factor<K, true>::kBlockScaled) sum *= b_scale;
  if (Factor<K, false>::kBlockScaled) return K::kHasBias ? sum + bias : sum;
  return K::kHasBias ? fused(sum, a_scale, bias) : sum * a_scale;
}
