#include <algorithm>
#include <cmath>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "tests/kernels/quantize/delayed_reference.hpp"
#include "tests/kernels/quantize/fixture.hpp"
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

// The operand's object, with a name for each extent that may have one.
std::string named(DType dtype, const Extents& shape, DimValues& dims, bool fixed_columns = false) {
  std::vector<std::string> names = {"A", "B", "M", "N"};
  names.erase(names.begin(), names.end() - std::ssize(shape));
  std::vector<std::string> extents;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const bool fixed = fixed_columns && axis + 1 == shape.size();
    if (!fixed) dims[names[axis]] = shape[axis];
    extents.push_back(fixed ? std::to_string(shape[axis]) : '"' + names[axis] + '"');
  }
  return fmt::format(R"({{"dtype": "{}", "shape": [{}]}})", name_of(dtype), fmt::join(extents, ", "));
}

// Varied data, at times with a run of zeros, or with one extreme value here and there.
// A fused layer is compared within an error, which says nothing of extremes: its data is `tame`.
std::function<HostTensor()> draw_data(DType dtype, const Extents& shape, bool tame = false) {
  const double odd = tame ? 0 : one_of<double>({0, -0.0, NAN, INFINITY, -HUGE_VAL, 1e-40, -6e4, 3e38});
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
  const bool inf_to_nan = chance(25);
  if (chance(12))
    return {kTensor, one_of({"static", "delayed"}), 0, false, false, draw_fp8_type(), "", inf_to_nan};
  const std::string rule = one_of({"multiplier", "divisor", "reciprocal"});
  const float floor = rule == "multiplier" && chance(50) ? 0 : one_of({1e-12F, 1e-4F, 0.3F});
  return {draw_block(), rule, floor, chance(30), chance(40), draw_fp8_type(), "", inf_to_nan};
}

std::int64_t draw_padding(std::int64_t across) {
  const std::int64_t multiple = chance(35) ? one_of({16, 128, 4, 8, 3, 100}) : 1;
  return multiple * across <= 2 * kMostElements ? multiple : 1;
}

// A norm allows no scale that waits for another row.
void fit_to_norm(reference::Quantize& op) {
  op.transpose = false;
  if (op.recipe.block.cols == 0 || op.recipe.block == reference::Block{1, 128}) return;
  op.recipe.preset.clear();
  op.recipe.block = {1, 8 << between(0, 5)};
}

}  // namespace

Sample draw_quantize() {
  const DType dtype = draw_float_type();
  const bool fused = chance(35);
  const bool swiglu = fused && chance(45);
  const bool norm = fused && !swiglu;
  Extents shape = draw_shape();
  if (swiglu) shape.back() *= shape.back() % 2 == 0 && chance(50) ? 1 : 2;
  if (norm) shape.back() = std::min<std::int64_t>(shape.back(), 65536 / size_of(dtype) - 128);
  const bool matrix = shape.size() > 1;
  const Extents batches(shape.begin(), shape.end() - (matrix ? 2 : 1));
  reference::Quantize op{.recipe = draw_recipe(), .transpose = matrix && chance(40), .swiglu = swiglu};
  if (norm) {
    op.norm = {one_of({1e-6F, 0.25F}), chance(30)};
    fit_to_norm(op);
  }
  op.pad_to = draw_padding(count_of({shape.begin(), shape.end() - 1}));
  if (matrix) op.pad_rows_to = draw_padding(count_of(batches) * (shape.back() + op.pad_to));

  Sample sample;
  sample.spec = fmt::format(
      R"({{"op": "quantize", "x": {}, "recipe": {}, "transpose": {}, "pad_to": {}, "pad_rows_to": {})",
      named(dtype, shape, sample.dims, norm), op.recipe.json(), op.transpose, op.pad_to, op.pad_rows_to);
  HostTensors given;
  const auto give = [&](const std::string& name, const HostTensor& tensor) {
    given[name] = tensor;
    sample.spec += fmt::format(R"(, "{}": {{"dtype": "{}"}})", name, name_of(tensor.dtype));
  };
  if (op.recipe.rule == "static" || op.recipe.rule == "delayed") {
    give(op.recipe.rule == "static" ? "scale" : "multiplier", scalar(one_of({0.04, 23.7, 1e-4, 512.0})));
  } else {
    if (chance(25)) give("scale_ub", scalar(one_of({1.7, 0.01, 1200.0})));
    if (op.recipe.block == kTensor && (norm || chance(35)))
      give("amax", scalar(one_of<double>({0.7, 0, -30, NAN})));
  }
  if (matrix && chance(25)) {
    const DType index = draw_index_type();
    give("row_counts", tensor_of(index, batches, draw_counts(count_of(batches), shape.end()[-2], index)));
  }
  if (swiglu) sample.spec += R"(, "activation": "swiglu", "dims": {"N": {"multiple_of": 2}})";
  const bool residual = norm && chance(55);
  if (norm) {
    sample.spec +=
        fmt::format(R"(, "norm": {{"eps": {}, "weight": "{}"}}{})", op.norm->eps,
                    op.norm->one_plus ? "one_plus" : "plain", residual ? R"(, "residual": {})" : "");
    give("weight", random_tensor(chance(30) ? draw_float_type() : dtype, {shape.back()}, 2));
  }
  sample.spec += '}';

  sample.inputs = [=, x = draw_data(dtype, shape, fused)] {
    HostTensors inputs = given;
    inputs["x"] = x();
    if (residual) inputs["residual"] = random_tensor(dtype, shape, 3);
    return inputs;
  };
  sample.check = [op](const HostTensors& before, const HostTensors& after) {
    expect_quantized(op, before, after);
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

Sample draw_clear_rows() {
  const DType dtype = draw_float_type();
  const Extents shape = {draw::extent(700), draw::extent(200)};
  const double count = draw_counts(1, shape[0], i64)[0];
  Sample sample;
  sample.spec = fmt::format(R"({{"op": "clear_rows", "x": {}, "row_counts": {{"dtype": "i64"}}}})",
                            named(dtype, shape, sample.dims));
  sample.inputs = [=] {
    return HostTensors{{"x", varied(dtype, shape)}, {"row_counts", tensor_of(i64, {}, {count})}};
  };
  sample.check = [=](const HostTensors& before, const HostTensors& after) {
    std::vector<double> values = values_of(before.at("x"));
    const auto kept = std::clamp<std::int64_t>(std::llround(count), 0, shape[0]);
    std::fill(values.begin() + kept * shape[1], values.end(), 0);
    expect_same_bits(after, {{"x", tensor_of(dtype, shape, values)}});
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
