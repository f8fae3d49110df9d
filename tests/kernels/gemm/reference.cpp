#include "tests/kernels/gemm/reference.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "tests/support/tensors.hpp"

namespace jit::test::reference {
namespace {

using i64 = std::int64_t;

// `row` counts through all the matrices, each of which has `rows`.
i64 scale_index(const ScaleSpec& spec, const Extents& scales, i64 rows, i64 row, i64 col) {
  if (const auto* name = std::get_if<std::string>(&spec.block))
    return *name == "row" ? row : spec.shape.empty() ? 0 : row / rows;
  const auto [height, width] = std::get<1>(spec.block);
  i64 down = row % rows / height;
  i64 across = col / width;
  if (spec.layout == "gemm" && height == 1) std::swap(down, across);
  return (row / rows * scales.end()[-2] + down) * scales.back() + across;
}

// For each row of a, counted through its batches, the matrix of b that it meets; -1 for none.
std::vector<i64> matrix_of_each_row(const tools::HostTensors& inputs) {
  const Extents& shape = inputs.at("a").shape;
  const i64 rows = shape.end()[-2];
  const auto counts_in = [&](const char* name) {
    std::vector<i64> counts;
    for (const double count : values_of(inputs.at(name)))
      counts.push_back(static_cast<i64>(std::clamp(count, 0.0, static_cast<double>(rows))));
    return counts;
  };
  std::vector<i64> matrices;
  if (inputs.contains("group_sizes")) {
    i64 group = 0;
    for (const i64 size : counts_in("group_sizes")) matrices.insert(matrices.end(), size, group++);
    matrices.resize(rows, -1);
    return matrices;
  }
  i64 batch = 0;
  for (const i64 count : inputs.contains("row_counts")
                             ? counts_in("row_counts")
                             : std::vector(shape.size() == 3 ? shape[0] : 1, rows)) {
    matrices.insert(matrices.end(), count, batch++);
    matrices.insert(matrices.end(), rows - count, -1);
  }
  return matrices;
}

// For each group of K, the whole slots that it sums.
std::vector<std::pair<i64, i64>> columns_of_each_group(const tools::HostTensors& inputs) {
  const i64 k = inputs.at("a").shape.back();
  std::vector<std::pair<i64, i64>> columns;
  for (i64 start = 0; const double stored : values_of(inputs.at("k_ends"))) {
    const i64 end = std::clamp(static_cast<i64>(stored), i64{0}, k);
    const i64 first = (start / 128 + std::ssize(columns)) * 128;
    columns.emplace_back(std::min(first, k),
                         std::min(first + (std::max<i64>(end - start, 0) + 127) / 128 * 128, k));
    start = end;
  }
  return columns;
}

}  // namespace

std::vector<double> scaled(const HostTensor& codes, const HostTensor& scales, const ScaleSpec& spec) {
  std::vector<double> values = values_of(codes);
  std::vector<double> factors = values_of(scales);
  for (double& factor : factors) factor = scales.dtype == DType::u8 ? std::exp2(factor - 127) : factor;
  const i64 rows = codes.shape.end()[-2];
  const i64 cols = codes.shape.back();
  for (i64 i = 0; i < std::ssize(values); ++i)
    values[i] *= factors.at(scale_index(spec, scales.shape, rows, i / cols, i % cols));
  return values;
}

std::vector<std::optional<double>> gemm(const GemmSpec& spec, const tools::HostTensors& inputs) {
  const auto factor = [&](const std::string& name, const ScaleSpec& scale) {
    const HostTensor& codes = inputs.at(name);
    return size_of(codes.dtype) == 2 ? values_of(codes) : scaled(codes, inputs.at(name + "_scale"), scale);
  };
  const std::vector<double> a = factor("a", spec.a_scale), b = factor("b", spec.b_scale);
  const i64 n = inputs.at("b").shape.end()[-2];
  const i64 k = inputs.at("b").shape.back();
  const std::vector<double> bias = spec.bias ? values_of(inputs.at("bias")) : std::vector(n, 0.0);
  const std::vector<double> held = values_of(inputs.at("out"));
  if (spec.k_ends) {
    std::vector<std::optional<double>> out;
    for (const auto& [first, end] : columns_of_each_group(inputs)) {
      for (auto row = a.begin(); row != a.end(); row += k) {
        for (auto column = b.begin(); column != b.end(); column += k)
          out.emplace_back(std::transform_reduce(row + first, row + end, column + first,
                                                 spec.accumulate ? held[out.size()] : 0));
      }
    }
    return out;
  }
  const std::vector<i64> matrices = matrix_of_each_row(inputs);

  const auto input = [&](const char* name) {
    return spec.epilogue ? values_of(inputs.at(name)) : std::vector<double>();
  };
  const std::vector<double> by_column = input("by_column"), r = input("r"), by_row = input("by_row");

  const i64 width = inputs.at("out").shape.back();
  std::vector<std::optional<double>> out(held.size());
  for (i64 i = 0; i < std::ssize(out); ++i) {
    if (matrices[i / width] < 0) continue;
    const auto product = [&](i64 column) {
      const i64 b_row = matrices[i / width] * n + column;
      const auto first = a.begin() + i / width * k;
      return std::transform_reduce(first, first + k, b.begin() + b_row * k, 0.0) + bias[b_row % bias.size()];
    };
    double value = product(i % width);
    if (spec.activation == "swiglu") value = value / (1 + std::exp(-value)) * product(i % width + width);
    if (spec.epilogue == kGatedEpilogue) value = std::max(value, 2 * product(i % width + width));
    if (spec.epilogue)
      value = value * by_column[i % width] + r[i % r.size()] - by_row[i / width % by_row.size()];
    out[i] = value + (spec.accumulate ? held[i] : 0);
  }
  return out;
}

}  // namespace jit::test::reference
