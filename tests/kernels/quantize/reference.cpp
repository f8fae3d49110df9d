#include "tests/kernels/quantize/reference.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>

#include <fmt/format.h>

namespace jit::test::reference {
namespace {

using i64 = std::int64_t;

i64 pieces(i64 extent, i64 piece) { return (extent + piece - 1) / piece; }
i64 padded(i64 extent, i64 multiple) { return pieces(extent, multiple) * multiple; }

// A tensor as a stack of matrices.
struct Stack {
  i64 count, rows, cols;

  explicit Stack(const Extents& shape)
      : count(shape.size() > 2 ? count_of({shape.begin(), shape.end() - 2}) : 1),
        rows(shape.size() > 1 ? shape.end()[-2] : 1),
        cols(shape.back()) {}

  i64 index(i64 matrix, i64 row, i64 col) const { return (matrix * rows + row) * cols + col; }

  template <class Visit>
  void for_each(Visit visit) const {
    for (i64 i = 0; i < count * rows * cols; ++i) visit(i, i / cols / rows, i / cols % rows, i % cols);
  }
};

// For each element, the index of its scale.
std::vector<i64> scale_indices(const Extents& shape, Block block, bool gemm_layout) {
  const Stack data(shape);
  const Stack scales(scale_shape(shape, block, gemm_layout));
  std::vector<i64> indices(count_of(shape));
  if (block == kTensor) return indices;
  data.for_each([&](i64 i, i64 matrix, i64 row, i64 col) {
    if (block == kRow) {
      indices[i] = matrix * data.rows + row;
    } else if (gemm_layout && block.rows == 1) {
      indices[i] = scales.index(matrix, col / block.cols, row);
    } else {
      indices[i] = scales.index(matrix, row / block.rows, col / block.cols);
    }
  });
  return indices;
}

float power_of_two_at_most(float value) {
  return value == 0 || std::isinf(value) ? value : std::ldexp(1.0F, std::ilogb(value));
}

float power_of_two_at_least(float value) {
  return power_of_two_at_most(value) == value ? value : 2 * power_of_two_at_most(value);
}

struct Scale {
  float stored = 0;
  float multiplier = 0;  // The divisor rule has none.
};

Scale scale_for(const Recipe& recipe, float amax, const tools::HostTensors& inputs) {
  const auto scalar = [&](const char* name) { return static_cast<float>(values_of(inputs.at(name))[0]); };
  if (recipe.rule == "static") return {scalar("scale"), 1 / scalar("scale")};
  if (recipe.rule == "delayed") return {1 / scalar("multiplier"), scalar("multiplier")};
  if (inputs.contains("amax")) amax = static_cast<float>(reference::amax(values_of(inputs.at("amax"))));

  const float top = recipe.format == DType::e4m3 ? 448 : 57344;
  float a = std::max(amax, recipe.amax_floor);
  if (inputs.contains("scale_ub")) a = std::min(a, scalar("scale_ub"));
  if (recipe.rule == "multiplier") {
    const DType dtype = inputs.at("x").dtype;
    float m = a == 0 || std::isinf(a) ? 1 : top / a;
    if (std::isinf(m)) m = dtype == DType::f16 ? 65504 : dtype == DType::bf16 ? 0x1.fep127F : FLT_MAX;
    if (recipe.pow2) m = power_of_two_at_most(m);
    return {1 / m, m};
  }
  float s = recipe.rule == "divisor" ? a / top : a * (1 / top);
  if (recipe.pow2) s = power_of_two_at_least(s);
  return {s, 1 / s};
}

std::pair<HostTensor, HostTensor> quantize_once(const Recipe& recipe, const Extents& shape,
                                                std::vector<double> x, const tools::HostTensors& inputs) {
  const Extents scales_shape = scale_shape(shape, recipe.block, recipe.gemm_layout);
  const std::vector<i64> scale_of = scale_indices(shape, recipe.block, recipe.gemm_layout);

  // Slots that keep -1 are the layout's padding. A row or a tensor has a scale even if it is empty.
  std::vector<double> amax(count_of(scales_shape), recipe.block.cols == 0 ? 0 : -1);
  for (size_t i = 0; i < x.size(); ++i) {
    amax[scale_of[i]] = std::max(amax[scale_of[i]], std::isnan(x[i]) ? 0 : std::abs(x[i]));
  }
  std::vector<Scale> scales(amax.size());
  std::vector<double> stored(amax.size());
  for (size_t i = 0; i < amax.size(); ++i) {
    if (amax[i] >= 0) scales[i] = scale_for(recipe, static_cast<float>(amax[i]), inputs);
    stored[i] = scales[i].stored;
  }

  const bool divides = recipe.rule == "divisor";
  for (size_t i = 0; i < x.size(); ++i) {
    const float value = recipe.inf_to_nan && std::isinf(x[i]) ? NAN : static_cast<float>(x[i]);
    x[i] = divides ? value / scales[scale_of[i]].stored : value * scales[scale_of[i]].multiplier;
  }
  return {tensor_of(recipe.format, shape, x), tensor_of(DType::f32, scales_shape, stored)};
}

std::vector<double> row_counts(const tools::HostTensors& inputs) {
  if (inputs.contains("row_counts")) return values_of(inputs.at("row_counts"));
  return std::vector<double>(Stack(inputs.at("x").shape).count, INFINITY);
}

}  // namespace

std::string Block::json() const {
  if (cols == 0) return *this == kRow ? R"("row")" : R"("tensor")";
  return fmt::format("[{}, {}]", rows, cols);
}

std::string Recipe::json() const {
  if (!preset.empty()) return '"' + preset + '"';
  return fmt::format(
      R"({{"block": {}, "rule": "{}", "amax_floor": {}, "pow2": {}, "scale_layout": "{}", "format": "{}", "inf_to_nan": {}}})",
      block.json(), rule, amax_floor, pow2, gemm_layout ? "gemm" : "plain", name_of(format), inf_to_nan);
}

const std::vector<Recipe>& presets() {
  static const std::vector<Recipe> kPresets = {
      {kRow, "multiplier", 1e-12F, false, false, DType::e4m3, "fbgemm_row"},
      {kRow, "divisor", 1.0F / 512, false, false, DType::e4m3, "mslk_row"},
      {{1, 128}, "divisor", 1e-10F, false, false, DType::e4m3, "vllm_group"},
      {{1, 128}, "reciprocal", 1e-4F, false, false, DType::e4m3, "deepgemm_1x128"},
      {{128, 128}, "reciprocal", 1e-4F, false, false, DType::e4m3, "deepgemm_128x128"},
      {{1, 128}, "multiplier", 0, true, true, DType::e4m3, "te_1x128"},
      {{128, 128}, "multiplier", 0, true, true, DType::e4m3, "te_128x128"},
      {kTensor, "multiplier", 0, false, false, DType::e4m3, "te_current"},
      {kTensor, "delayed", 0, false, false, DType::e4m3, "te_delayed"},
      {kTensor, "static", 0, false, false, DType::e4m3, "static"},
  };
  return kPresets;
}

Recipe preset(const std::string& name) {
  return presets().at(std::ranges::find(presets(), name, &Recipe::preset) - presets().begin());
}

double amax(const std::vector<double>& values) {
  double largest = 0;
  for (const double value : values)
    largest = std::isnan(value) ? largest : std::max(largest, std::abs(value));
  return largest;
}

Extents scale_shape(const Extents& data, Block block, bool gemm_layout) {
  if (block == kTensor || (block == kRow && data.size() == 1)) return {1};
  if (block == kRow) return {data.begin(), data.end() - 1};
  const i64 down = pieces(Stack(data).rows, block.rows);
  const i64 across = pieces(data.back(), block.cols);
  Extents shape = data;
  shape.resize(std::max<size_t>(data.size(), 2));
  shape.end()[-2] = gemm_layout && block.rows == 1 ? across : down;
  shape.back() = gemm_layout ? padded(block.rows == 1 ? down : across, 4) : across;
  return shape;
}

tools::HostTensors produce(const Quantize& op, const tools::HostTensors& inputs, double nudge) {
  const HostTensor& x = inputs.at("x");
  const Stack given(x.shape);
  std::vector<double> values = values_of(x);
  tools::HostTensors outputs;
  if (inputs.contains("residual")) {
    std::vector<double> sums = values_of(inputs.at("residual"));
    const std::vector<double> counts = row_counts(inputs);
    given.for_each([&](i64 i, i64 matrix, i64 row, i64) {
      if (static_cast<double>(row) < counts[matrix]) sums[i] = static_cast<float>(sums[i] + values[i]);
    });
    values = values_of(outputs["residual"] = tensor_of(x.dtype, x.shape, sums));
  }

  Extents shape = x.shape;
  if (op.swiglu) shape.back() /= 2;
  const std::vector<double> weight = op.norm ? values_of(inputs.at("weight")) : std::vector<double>();
  std::vector<double> produced;
  for (auto row = values.begin(); row != values.end(); row += given.cols) {
    const double mean = std::inner_product(row, row + given.cols, row, 0.0) / static_cast<double>(given.cols);
    for (i64 col = 0; col < shape.back(); ++col) {
      produced.push_back(
          nudge * row[col] *
          (op.norm ? (op.norm->one_plus ? 1 + weight[col] : weight[col]) / std::sqrt(mean + op.norm->eps)
                   : row[col + shape.back()] / (1 + std::exp(-row[col]))));
    }
  }
  outputs["x"] = tensor_of(x.dtype, shape, produced);
  return outputs;
}

tools::HostTensors quantize(const Quantize& op, const tools::HostTensors& inputs) {
  const HostTensor& x = inputs.at("x");
  Extents shape = x.shape;
  shape.back() = padded(shape.back(), op.pad_to);
  if (shape.size() > 1) shape.end()[-2] = padded(shape.end()[-2], op.pad_rows_to);

  const Stack given(x.shape);
  const Stack full(shape);
  const std::vector<double> values = values_of(x);
  const std::vector<double> counts = row_counts(inputs);
  std::vector<double> straight(count_of(shape));
  std::vector<double> turned(count_of(shape));
  given.for_each([&](i64 i, i64 matrix, i64 row, i64 col) {
    if (static_cast<double>(row) >= counts[matrix]) return;
    straight[full.index(matrix, row, col)] = values[i];
    turned[(matrix * full.cols + col) * full.rows + row] = values[i];
  });

  tools::HostTensors outputs;
  std::tie(outputs["q"], outputs["scale"]) = quantize_once(op.recipe, shape, straight, inputs);
  if (op.recipe.rule == "static") outputs.erase("scale");
  if (op.recipe.rule == "delayed") outputs["amax"] = tensor_of(DType::f32, {1}, {amax(straight)});
  if (op.transpose) {
    std::swap(shape.end()[-2], shape.back());
    std::tie(outputs["q_t"], outputs["scale_t"]) = quantize_once(op.recipe, shape, turned, inputs);
  }
  return outputs;
}

HostTensor dequantize(const HostTensor& q, const HostTensor& scale, Block block, bool gemm_layout,
                      DType out) {
  const std::vector<i64> scale_of = scale_indices(q.shape, block, gemm_layout);
  const std::vector<double> scales = values_of(scale);
  std::vector<double> values = values_of(q);
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = static_cast<float>(values[i]) * static_cast<float>(scales[scale_of[i]]);
  }
  return tensor_of(out, q.shape, values);
}

}  // namespace jit::test::reference
