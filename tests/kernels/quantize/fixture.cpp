#include "tests/kernels/quantize/fixture.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace jit::test {
namespace {

// The error of a fused layer in float32, before it is rounded to x's type.
constexpr double kLayerError = 1e-5;

HostTensors reference_outputs(const reference::Quantize& op, HostTensors inputs, double nudge) {
  if (!op.swiglu && !op.norm) return reference::quantize(op, inputs);
  HostTensors outputs = reference::produce(op, inputs, nudge);
  inputs["x"] = outputs.extract("x").mapped();
  outputs.merge(reference::quantize(op, inputs));
  return outputs;
}

// A value that rounds the other way may move its block's scale, and with that a few codes by one step.
void expect_between(const HostTensors& actual, const HostTensors& low, const HostTensors& high) {
  ASSERT_EQ(actual.size(), low.size());
  for (const auto& [name, got] : actual) {
    SCOPED_TRACE(name);
    ASSERT_EQ(got.shape, low.at(name).shape);
    const std::vector<double> values = values_of(got);
    const std::vector<double> lows = values_of(low.at(name));
    const std::vector<double> highs = values_of(high.at(name));
    size_t moved = 0;
    for (size_t i = 0; i < values.size(); ++i) {
      if (values[i] >= std::min(lows[i], highs[i]) && values[i] <= std::max(lows[i], highs[i])) continue;
      const auto steps = [&, &name = name, &got = got](const HostTensors& from) {
        return std::abs(got.bytes[i] - from.at(name).bytes[i]);
      };
      ASSERT_TRUE(size_of(got.dtype) == 1 && std::min(steps(low), steps(high)) <= 1)
          << values[i] << " for " << lows[i] << " at " << i;
      ++moved;
    }
    EXPECT_LE(moved, 2 + values.size() / 100);
  }
}

}  // namespace

std::string operand_json(DType dtype, const Extents& shape, Layout layout) {
  const std::string keys =
      fmt::format(R"("dtype": "{}", "shape": [{}])", name_of(dtype), fmt::join(shape, ", "));
  if (layout == Layout::dense) return '{' + keys + '}';

  std::vector<size_t> inner_first(shape.size());
  std::iota(inner_first.rbegin(), inner_first.rend(), 0);
  if (layout == Layout::column_major && shape.size() > 1) std::swap(inner_first[0], inner_first[1]);
  const bool aligned = layout == Layout::pitched || layout == Layout::column_major;
  Extents strides(shape.size());
  std::int64_t stride = layout == Layout::scattered ? 3 : 1;
  for (const size_t axis : inner_first) {
    strides[axis] = stride;
    stride = aligned ? (stride * shape[axis] / 16 + 2) * 16 : (stride * shape[axis] + 2) | 1;
  }
  return fmt::format(R"({{{}, "strides": [{}], "align": {}}})", keys, fmt::join(strides, ", "),
                     aligned ? 16 : size_of(dtype));
}

HostTensor varied(DType dtype, const Extents& shape) {
  std::vector<double> values = values_of(random_tensor(DType::f32, shape, count_of(shape)));
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = std::ldexp(values[i], static_cast<int>(i / shape.back() % 7 + i % shape.back() / 3 % 5) - 6);
  }
  return tensor_of(dtype, shape, values);
}

HostTensor scalar(double value) { return tensor_of(DType::f32, {1}, {value}); }

void expect_same_bits(const HostTensors& actual, const HostTensors& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (const auto& [name, wanted] : expected) {
    const HostTensor& got = actual.at(name);
    ASSERT_EQ(got.dtype, wanted.dtype) << name;
    ASSERT_EQ(got.shape, wanted.shape) << name;
    if (got.bytes == wanted.bytes) continue;
    const size_t first =
        (std::ranges::mismatch(got.bytes, wanted.bytes).in1 - got.bytes.begin()) / size_of(got.dtype);
    ADD_FAILURE() << fmt::format("{} [{}] first differs at row {}, column {}: {} for {}", name,
                                 fmt::join(got.shape, ", "), first / got.shape.back(),
                                 first % got.shape.back(), values_of(got)[first], values_of(wanted)[first]);
  }
}

void expect_quantized(const reference::Quantize& op, const HostTensors& inputs, const HostTensors& actual) {
  const HostTensors low = reference_outputs(op, inputs, 1 - kLayerError);
  if (op.swiglu || op.norm) {
    expect_between(actual, low, reference_outputs(op, inputs, 1 + kLayerError));
  } else {
    expect_same_bits(actual, low);
  }
}

std::string QuantizeFixture::spec_for(const QuantizeCase& test, const HostTensors& inputs,
                                      const HostTensors& outputs) {
  const HostTensor& x = inputs.at("x");
  std::string spec = fmt::format(
      R"({{"op": "quantize", "x": {}, "recipe": {}, "transpose": {}, "pad_to": {}, "pad_rows_to": {})",
      test.x_keys.empty() ? operand_json(x.dtype, x.shape, test.x)
                          : fmt::format(R"({{"dtype": "{}", {}}})", name_of(x.dtype), test.x_keys),
      test.op.recipe.json(), test.op.transpose, test.op.pad_to, test.op.pad_rows_to);
  for (const char* name : {"scale_ub", "row_counts", "amax", "weight"}) {
    if (!inputs.contains(name)) continue;
    spec += fmt::format(R"(, "{}": {{"dtype": "{}"}})", name, name_of(inputs.at(name).dtype));
  }
  if (test.op.swiglu) spec += R"(, "activation": "swiglu")";
  if (const auto& norm = test.op.norm)
    spec += fmt::format(R"(, "norm": {{"eps": {}, "weight": "{}"}})", norm->eps,
                        norm->one_plus ? "one_plus" : "plain");
  for (const auto& [name, output] : outputs) {
    if (test.outputs == Layout::dense) {
      if (name == "residual") spec += R"(, "residual": {})";
      continue;
    }
    spec += fmt::format(R"(, "{}": {})", name, operand_json(output.dtype, output.shape, test.outputs));
  }
  return spec + (test.keys.empty() ? "" : ", ") + test.keys + '}';
}

void QuantizeFixture::check(const QuantizeCase& test, HostTensors inputs, const LaunchOptions& options,
                            Runtime& from) {
  if (test.op.recipe.rule == "static") inputs.try_emplace("scale", scalar(0.04));
  if (test.op.recipe.rule == "delayed") inputs.try_emplace("multiplier", scalar(23.7));
  const HostTensors expected = reference_outputs(test.op, inputs, 1);
  const std::string spec = spec_for(test, inputs, expected);
  SCOPED_TRACE(fmt::format("{} on [{}]", spec, fmt::join(inputs.at("x").shape, ", ")));
  HostTensors given = inputs;
  for (const auto& [name, output] : expected) {
    if (name != "residual") given[name] = poisoned(output.dtype, output.shape);
  }
  expect_quantized(test.op, inputs, tools::run_kernel(from.get_kernel(spec), given, options));
}

}  // namespace jit::test
