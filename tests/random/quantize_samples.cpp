#include <algorithm>
#include <cmath>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "tests/kernels/delayed_reference.hpp"
#include "tests/kernels/quantize_fixture.hpp"
#include "tests/random/sample.hpp"

namespace jit::test {
namespace {

using draw::between;
using draw::chance;
using draw::one_of;
using enum DType;

constexpr std::int64_t kMostElements = 160'000;

// Rows or columns are drawn first in turn, so that both can be long.
Extents draw_shape() {
  Extents shape(one_of({1, 2, 2, 2, 2, 3, 3, 4}));
  std::int64_t room = kMostElements;
  const auto take = [&](std::int64_t& extent, std::int64_t most) {
    extent = draw::extent(std::min(most, room));
    room /= std::max<std::int64_t>(extent, 1);
  };
  for (size_t axis = 0; axis + 2 < shape.size(); ++axis) take(shape[axis], 4);
  const bool rows_first = shape.size() > 1 && chance(60);
  if (rows_first) take(shape.end()[-2], 1300);
  take(shape.back(), chance(15) ? 40'000 : 4200);
  if (shape.size() > 1 && !rows_first) take(shape.end()[-2], 1300);
  return shape;
}

// The operand's object, with a name for each extent.
std::string named(DType dtype, const Extents& shape, DimValues& dims) {
  std::vector<std::string> names = {"A", "B", "M", "N"};
  names.erase(names.begin(), names.end() - std::ssize(shape));
  for (size_t axis = 0; axis < shape.size(); ++axis) dims[names[axis]] = shape[axis];
  return fmt::format(R"({{"dtype": "{}", "shape": ["{}"]}})", name_of(dtype), fmt::join(names, R"(", ")"));
}

// Varied data, at times with a run of zeros, or with one extreme value here and there.
std::function<HostTensor()> draw_data(DType dtype, const Extents& shape) {
  const double odd = one_of<double>({0, -0.0, NAN, INFINITY, -HUGE_VAL, 1e-40, -6e4, 3e38});
  const std::int64_t period = chance(30) ? between(1, 3000) : kMostElements;
  const std::int64_t zeros = chance(15) ? between(0, count_of(shape)) : 0;
  return [=] {
    std::vector<double> values = values_of(varied(dtype, shape));
    std::fill_n(values.begin(), zeros, 0);
    for (std::int64_t i = period - 1; i < std::ssize(values); i += period) values[i] = odd;
    return tensor_of(dtype, shape, values);
  };
}

reference::Block draw_block() {
  if (chance(55)) {
    if (chance(25)) return {draw::size(300), draw::size(300)};
    return {one_of({1, 1, 1, 2, 16, 32, 128, 128, 256}), one_of({128, 128, 128, 1, 4, 8, 16, 32, 64, 512})};
  }
  return one_of({kRow, kTensor});
}

reference::Recipe draw_recipe() {
  if (chance(30)) return one_of(reference::presets());
  if (chance(12)) return {.block = kTensor, .rule = one_of({"static", "delayed"}), .format = draw_fp8_type()};
  const std::string rule = one_of({"multiplier", "divisor", "reciprocal"});
  const float floor = rule == "multiplier" && chance(50) ? 0 : one_of({1e-12F, 1e-4F, 0.3F});
  return {draw_block(), rule, floor, chance(30), chance(40), draw_fp8_type()};
}

std::int64_t draw_padding(std::int64_t across) {
  const std::int64_t multiple = chance(35) ? one_of({16, 128, 4, 8, 3, 100}) : 1;
  return multiple * across <= 2 * kMostElements ? multiple : 1;
}

}  // namespace

Sample draw_quantize() {
  const DType dtype = draw_float_type();
  const Extents shape = draw_shape();
  const bool matrix = shape.size() > 1;
  const Extents batches(shape.begin(), shape.end() - (matrix ? 2 : 1));
  reference::Quantize op{.recipe = draw_recipe(), .transpose = matrix && chance(40)};
  op.pad_to = draw_padding(count_of({shape.begin(), shape.end() - 1}));
  if (matrix) op.pad_rows_to = draw_padding(count_of(batches) * (shape.back() + op.pad_to));

  Sample sample;
  sample.spec = fmt::format(
      R"({{"op": "quantize", "x": {}, "recipe": {}, "transpose": {}, "pad_to": {}, "pad_rows_to": {})",
      named(dtype, shape, sample.dims), op.recipe.json(), op.transpose, op.pad_to, op.pad_rows_to);
  HostTensors given;
  const auto give = [&](const std::string& name, const HostTensor& tensor) {
    given[name] = tensor;
    sample.spec += fmt::format(R"(, "{}": {{"dtype": "{}"}})", name, name_of(tensor.dtype));
  };
  if (op.recipe.rule == "static" || op.recipe.rule == "delayed") {
    give(op.recipe.rule == "static" ? "scale" : "multiplier", scalar(one_of({0.04, 23.7, 1e-4, 512.0})));
  } else {
    if (chance(25)) give("scale_ub", scalar(one_of({1.7, 0.01, 1200.0})));
    if (op.recipe.block == kTensor && chance(35)) give("amax", scalar(one_of<double>({0.7, 0, -30, NAN})));
  }
  if (matrix && chance(25)) {
    const DType index = draw_index_type();
    give("row_counts", tensor_of(index, batches, draw_counts(count_of(batches), shape.end()[-2], index)));
  }
  sample.spec += '}';

  sample.inputs = [given, x = draw_data(dtype, shape)] {
    HostTensors inputs = given;
    inputs["x"] = x();
    return inputs;
  };
  sample.check = [op](const HostTensors& before, const HostTensors& after) {
    expect_same_bits(after, reference::quantize(op, before));
  };
  return sample;
}

Sample draw_amax() {
  const DType dtype = draw_float_type();
  const Extents shape = draw_shape();
  Sample sample;
  sample.spec = fmt::format(R"({{"op": "amax", "x": {}}})", named(dtype, shape, sample.dims));
  sample.inputs = [x = draw_data(dtype, shape)] { return HostTensors{{"x", x()}}; };
  sample.check = [](const HostTensors& before, const HostTensors& after) {
    expect_same_bits(after, {{"amax", scalar(reference::amax(values_of(before.at("x"))))}});
  };
  return sample;
}

Sample draw_delayed_update() {
  const reference::Update update{draw_fp8_type(), static_cast<int>(between(0, 24)),
                                 one_of({"max", "most_recent"})};
  const Extents shape = {draw::extent(140), draw::extent(1100)};
  Sample sample;
  sample.spec = update.spec(R"("history": )" + named(f32, shape, sample.dims));
  sample.inputs = [shape, history = draw_data(f32, shape), amax = draw_data(f32, {shape[0]})] {
    return HostTensors{{"history", history()}, {"amax", amax()}, {"multiplier", varied(f32, {shape[0]})}};
  };
  sample.check = [update](const HostTensors& before, const HostTensors& after) {
    expect_same_bits(after, update(before));
  };
  return sample;
}

Sample draw_dequantize() {
  const DType format = draw_fp8_type();
  const DType out = draw_float_type();
  const Extents shape = draw_shape();
  const reference::Block block = draw_block();
  const bool gemm_layout = chance(40);
  Sample sample;
  sample.spec = fmt::format(
      R"({{"op": "dequantize", "q": {}, "scale": {{"block": {}, "layout": "{}"}}, "out": {{"dtype": "{}"}}}})",
      named(format, shape, sample.dims), block.json(), gemm_layout ? "gemm" : "plain", name_of(out));
  sample.inputs = [=, scale = draw_data(f32, reference::scale_shape(shape, block, gemm_layout))] {
    HostTensor q{format, shape};
    for (std::int64_t i = 0; i < count_of(shape); ++i) q.bytes.push_back(static_cast<char>(i * 5 + i / 251));
    return HostTensors{{"q", q}, {"scale", scale()}};
  };
  sample.check = [=](const HostTensors& before, const HostTensors& after) {
    expect_same_bits(
        after, {{"out", reference::dequantize(before.at("q"), before.at("scale"), block, gemm_layout, out)}});
  };
  return sample;
}

}  // namespace jit::test
