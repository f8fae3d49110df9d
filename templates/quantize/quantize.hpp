#pragma once

#include "base/functions.hpp"
#include "base/k_groups.hpp"
#include "base/scale_rule.hpp"

// Addressing for every quantize kernel. x, q and the scales are [batch, batch, rows, columns]; q's shape
// includes the padding, and the scales' shape that of their layout. Under a gated prologue x is the gate
// half.

struct Batch {
  i64 outer, inner;
};

// A rectangle of one matrix: a block that shares a scale, or a tile of them.
struct Region {
  Batch batch;
  i64 down, across;        // Its place in the grid of regions.
  i64 row, col;            // Its first element.
  i64 rows_in, cols_in;    // How much of it x holds. The rest counts as zeros, and is not read.
  i64 rows_out, cols_out;  // How much of it q holds.
  i64 shift;     // From its place on the grouped axis to that in x, where groups are not spread out.
  i64 x_offset;  // The same in elements of x.

  template <class T>
  KJ_FN T* at(const View<T, 4>& view, i64 r, i64 c) const {
    return view.at(batch.outer, batch.inner, row + r, col + c);
  }

  // For an input of the prologue, which lies as x does.
  template <int kGroupedAxis, class T>
  KJ_FN T* input_at(const View<T, 4>& view, i64 r, i64 c) const {
    return at(view, kGroupedAxis == 0 ? r + shift : r, kGroupedAxis == 1 ? c + shift : c);
  }
};

// With both outputs, q needs every row of x. So those past the last end count as one more group.
template <class K>
KJ_FN KGroup group_in_slot(const K& k, i64 slot, i64 length) {
  if constexpr (K::kTranspose) {
    const i64 groups = k.k_ends().shape[0], start = clamp<i64>(*k.k_ends().at(groups - 1), 0, length);
    if (slot >= start / kSlot + groups) return {start, length - start, start / kSlot + groups};
  }
  return k_group_at(k.k_ends(), slot, length);
}

// Regions of k.region_rows() by k.region_cols() are numbered row by row. One past the last is empty. With
// groups, only the slot that begins `top` rows down the region may be read.
template <class K>
KJ_FN Region locate_region(const K& k, i64 index, i64 top = 0) {
  const auto x = k.x();
  const bool exists = index < k.regions();
  Region region{};
  // Batches that share one x run side by side, so that it comes from memory once.
  if constexpr (K::kBatchesFirst) region.batch.inner = peel(index, x.shape[1]);
  region.across = peel(index, k.regions_across());
  if (x.shape[0] * x.shape[1] == 1) {
    region.down = index;
  } else {
    region.down = peel(index, k.regions_down());
    if constexpr (!K::kBatchesFirst) region.batch.inner = peel(index, x.shape[1]);
    region.batch.outer = index;
  }
  region.row = region.down * k.region_rows();
  region.col = region.across * k.region_cols();
  if (!exists) return region;

  i64 held[2] = {x.shape[2], x.shape[3]};
  if constexpr (K::kCountedAxis >= 0) {
    const i64 count = *k.row_counts().at(region.batch.outer, region.batch.inner);
    held[K::kCountedAxis] = clamp<i64>(count, 0, held[K::kCountedAxis]);
  }
  if constexpr (K::kGroupedAxis >= 0) {
    const i64 slot = (K::kGroupedAxis == 0 ? region.row + top : region.col) / kSlot;
    const KGroup group = group_in_slot(k, slot, held[K::kGroupedAxis]);
    held[K::kGroupedAxis] = group.first_slot * kSlot + group.size;
    region.shift = group.start - group.first_slot * kSlot;
    region.x_offset = region.shift * x.stride[2 + K::kGroupedAxis];
  }
  region.rows_in = clamp<i64>(held[0] - region.row, 0, k.region_rows());
  region.cols_in = clamp<i64>(held[1] - region.col, 0, k.region_cols());
  if (K::kSkipsUncounted && region.rows_in == 0) return region;
  region.rows_out = lesser(k.padded_rows() - region.row, k.region_rows());
  region.cols_out = lesser(k.padded_cols() - region.col, k.region_cols());
  return region;
}

// Stores the scale at (down, across) of a grid of blocks. The last block of each row and column also
// clears the layout's padding behind it, which is on one axis at most.
KJ_FN void store_scale(const View<f32, 4>& scales, Batch batch, i64 down, i64 across, i64 blocks_down,
                       i64 blocks_across, float scale) {
  float* slot = scales.at(batch.outer, batch.inner, down, across);
  *slot = scale;
  const int below = down + 1 == blocks_down ? scales.shape[2] - blocks_down : 0;
  const int beside = across + 1 == blocks_across ? scales.shape[3] - blocks_across : 0;
#pragma unroll 1
  for (int i = below + beside; i > 0; --i) *(slot += below ? scales.stride[2] : scales.stride[3]) = 0;
}

// With one scale for the tensor, one thread stores it: also when the tensor is empty.
template <class K>
KJ_FN void store_tensor_scale(const K& k, float scale) {
  if constexpr (K::kRule != Rule::given) *k.tensor_scale().data = scale;
  if constexpr (K::kTranspose) *k.tensor_scale_t().data = scale;
}
