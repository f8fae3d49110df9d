#pragma once

#include "gemm/cpu/gemm_packed.hpp"
#include "gemm/gemm_cast.hpp"
#include "quantize/cpu/quantize_amax.hpp"

// `count` values of one row, from column n.
template <class K>
KJ_FN void store_row(const K& k, i64 batch, i64 row, i64 n, float* values, i64 count) {
  if constexpr (K::kQuantizes) {
    static_assert(kTileColumns<K> == kScaledColumns);
    float amax = 0;
    for (i64 c = 0; c < count; ++c)
      amax = max_abs(amax, values[c] = widen(narrow<typename K::In>(values[c])));
    if constexpr (K::kReportsAmax) report_amax(k, amax);
    const Scaling scaling = scaling_for(k, amax);
    store_run_scale(k, batch, row, n, scaling.scale);
    for (i64 c = 0; c < count; ++c) *k.out().at(batch, row, n + c) = cast_with<K>(scaling, values[c]);
  } else {
    for (i64 c = 0; c < count; ++c) {
      auto& out = *k.out().at(batch, row, n + c);
      out = narrow<typename K::Out>(K::kAccumulate ? values[c] + widen(out) : values[c]);
    }
  }
}

// Rows [m, m_end) of one matrix, by the tile's columns.
template <class K>
KJ_FN void multiply_rows(const K& k, i64 batch, i64 m, i64 m_end, const TileColumns& columns) {
  using A = Factor<K, false>;
  using B = Factor<K, true>;
  constexpr int kTerms = K::kTileN / kTileColumns<K>;  // Rows of b for each column, side by side in the tile.
  constexpr int kPart = kDepth / K::kParts;
  const i64 depth = k.a().shape[2], n = columns.first;
  const i64 cols = lesser<i64>((columns.end - n) * kTerms, K::kTileN);
  const auto b_part = [&](i64 c) -> u32 { return B::kPaired ? c % 2 : B::weight_part_at(n).b_part; };
  const auto b_row = [&](i64 c) {
    return n - B::weight_part_at(n).seam + c / kTerms + (B::kPaired ? 0 : c % kTerms * columns.end);
  };
  float sums[K::kTileM][K::kTileN] = {};
  float b[kPart][K::kTileN] = {};  // Transposed, so that the innermost loop vectorizes with no reordered sum.

  Steps steps{0, int(ceil_div(depth, kDepth))};
  if constexpr (K::kDividesK) steps = steps_of_group(k, batch);
  for (i64 part = steps.first * K::kParts; part < steps.end * K::kParts && part * kPart < depth; ++part) {
    const i64 first = part * kPart, count = lesser<i64>(depth - first, kPart);
    for (i64 c = 0; c < cols; ++c) {
      if constexpr (B::kPacked) {
        for (i64 at = 0; at < count; at += kChunk) {
          float weights[kChunk];
          unpack_chunk(k, b_part(c), batch, b_row(c), (first + at) / kChunk, weights);
          for (int i = 0; i < kChunk; ++i) b[at + i][c] = weights[i];
        }
      } else {
        for (i64 i = 0; i < count; ++i) b[i][c] = widen(*k.b(b_part(c)).at(batch, b_row(c), first + i));
      }
    }
    for (i64 row = m; row < m_end; ++row) {
      float partial[K::kTileN] = {};
      const i64 source = A::source(k, row);
      for (i64 i = 0; i < count; ++i) {
        const float a = widen(*k.a().at(batch, source, first + i));
        for (int c = 0; c < K::kTileN; ++c) partial[c] += a * b[i][c];
      }
      const float a_scale = A::kBlockScaled ? *A::scale(k, batch, row, part) : 1;
      for (i64 c = 0; c < cols; ++c) {
        sums[row - m][c] +=
            partial[c] *
            (a_scale * (B::kBlockScaled ? scale_value(*B::scale(k, batch, b_row(c), part, b_part(c))) : 1));
      }
    }
  }

  for (i64 row = m; row < m_end; ++row) {
    const auto finished = [&](i64 c) {
      float bias = 0;
      if constexpr (K::kHasBias)
        bias = has_bias<K>(b_part(c)) ? widen(*k.bias(b_part(c)).at(batch, b_row(c))) : 0;
      return finish<K>(sums[row - m][c], A::row_scale(k, batch, row),
                       B::row_scale(k, batch, b_row(c), b_part(c)), bias);
    };
    float results[kTileColumns<K>];
    for (i64 c = 0; c < cols; c += kTerms) {
      float values[K::kValues] = {finished(c), finished(c), finished(c + kTerms - 1)};
      k.for_each_input(
          [&](int slot, auto input, auto) { values[slot] = widen(*input.at(batch, row, n + c / kTerms)); });
      results[c / kTerms] = K::evaluate(values);
    }
    store_row(k, batch, row, n, results, cols / kTerms);
  }
}

template <class K>
void gemm(const K& k, i64 index) {
  const i64 rows = k.a().shape[1];
  const TileColumns columns = tile_columns(k, peel(index, tiles_across(k)));
  const i64 m = peel(index, ceil_div(rows, K::kTileM)) * K::kTileM, m_end = lesser<i64>(m + K::kTileM, rows);
  if constexpr (K::kGroups == Groups::stacked) {
    for (i64 group = 0, start = 0; group < k.b().shape[0] && start < m_end; ++group) {
      const i64 end = start + rows_of_group(k, group);
      if (end > greater(start, m)) multiply_rows(k, group, greater(start, m), lesser(end, m_end), columns);
      start = end;
    }
  } else if constexpr (K::kGroups == Groups::masked) {
    const i64 end = lesser<i64>(rows_of_group(k, index), m_end);
    if (end > m) multiply_rows(k, index, m, end, columns);
  } else {
    multiply_rows(k, index, m, m_end, columns);
  }
}
