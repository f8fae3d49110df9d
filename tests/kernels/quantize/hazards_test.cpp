#include <algorithm>
#include <cmath>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "tests/kernels/quantize/fixture.hpp"
#include "tests/support/vast.hpp"
#include "tools/kernjit/run/buffer.hpp"

namespace jit::test {
namespace {

using enum DType;

class QuantizeHazards : public QuantizeFixture {
 protected:
  // The GPU gets tensors of over 2^31 elements. The cpu gets small ones, with rows that far apart.
  static std::string vast(DType dtype, const Extents& shape) {
    Extents strides(shape.size(), 1);
    strides[0] = on_gpu() ? count_of(shape) / shape[0] : (std::int64_t{1} << 31) / (shape[0] - 8);
    return fmt::format(R"({{"dtype": "{}", "shape": [{}], "strides": [{}]}})", name_of(dtype),
                       fmt::join(shape, ", "), fmt::join(strides, ", "));
  }

  static void check_corners(const std::string& spec, const HostTensors& inputs, const HostTensors& expected) {
    SCOPED_TRACE(spec);
    HostTensors corners = inputs;
    for (const auto& [name, wanted] : expected) corners[name] = poisoned(wanted.dtype, wanted.shape);
    expect_same_bits(run_in_far_corners(runtime().get_kernel(spec), corners), expected);
  }

  static Extents vast_matrix() { return on_gpu() ? Extents{524416, 4096} : Extents{256, 128}; }
};

TEST_P(QuantizeHazards, K1TheLastRowsOfAVastTensorEqualThoseRowsAlone) {
  const Extents shape = vast_matrix();
  const HostTensors inputs = {{"x", varied(bf16, {128, shape[1]})}};
  for (const char* name : {"fbgemm_row", "deepgemm_1x128", "te_current"}) {
    check_corners(fmt::format(R"({{"op": "quantize", "recipe": "{}", "transpose": true, "x": {}, "q": {},
                                   "q_t": {}}})",
                              name, vast(bf16, shape), vast(e4m3, shape), vast(e4m3, {shape[1], shape[0]})),
                  inputs, reference::quantize({preset(name), true}, inputs));
  }
}

TEST_P(QuantizeHazards, K1TheEndOfOneVastRow) {
  const Extents shape = {on_gpu() ? (std::int64_t{1} << 31) + 1024 : 1024};
  const HostTensors inputs = {{"x", varied(bf16, {256})}};
  check_corners(fmt::format(R"({{"op": "quantize", "recipe": "vllm_group", "x": {}, "q": {}}})",
                            vast(bf16, shape), vast(e4m3, shape)),
                inputs, reference::quantize({preset("vllm_group")}, inputs));
}

TEST_P(QuantizeHazards, K1Dequantize) {
  const Extents shape = vast_matrix();
  const HostTensor q = varied(e4m3, {4, shape[1]});
  const HostTensor scale = varied(f32, {4, shape[1] / 128});
  check_corners(fmt::format(R"({{"op": "dequantize", "scale": {{"block": [1, 128]}}, "q": {}, "out": {}}})",
                            vast(e4m3, shape), vast(bf16, shape)),
                {{"q", q}, {"scale", scale}},
                {{"out", reference::dequantize(q, scale, {1, 128}, false, bf16)}});
}

TEST_P(QuantizeHazards, K2ZerosAndSubnormalsGiveFiniteScalesAndNoNan) {
  const Extents shape = {130, 392};
  for (const reference::Recipe& recipe : reference::presets()) {
    if (recipe.rule == "static" || recipe.rule == "delayed") continue;
    for (const double value : {0.0, 0x1p-133}) {
      const HostTensors inputs = {{"x", tensor_of(bf16, shape, std::vector(count_of(shape), value))}};
      check({{recipe}}, inputs);
      const HostTensors outputs = run(spec_for({{recipe}}, inputs), inputs);
      EXPECT_TRUE(
          std::ranges::all_of(values_of(outputs.at("scale")), [](double s) { return std::isfinite(s); }));
      EXPECT_TRUE(std::ranges::all_of(values_of(outputs.at("q")),
                                      [&](double q) { return value == 0 ? q == 0 : std::isfinite(q); }));
    }
  }
}

TEST_P(QuantizeHazards, P3InfToNanChangesTheCodesOfInfinitiesAlone) {
  std::vector<double> values = values_of(varied(bf16, {130, 136}));
  values[3] = INFINITY;
  values[130 * 136 - 1] = -INFINITY;
  values[200] = -0.0;
  for (const char* name : {"fbgemm_row", "te_1x128", "te_delayed"}) {
    reference::Recipe recipe = preset(name);
    recipe.preset.clear();
    recipe.inf_to_nan = true;
    check({{recipe, true}}, tensor_of(bf16, {130, 136}, values));
  }
}

TEST_P(QuantizeHazards, K3NoRowsAndNullPointers) {
  const Kernel kernel = runtime().get_kernel(
      spec_for({.op = {preset("vllm_group")}, .x_keys = R"("shape": ["M", 256])"}, {{"x", {bf16}}}));
  EXPECT_NO_THROW(kernel({{"x", {nullptr, bf16, {0, 256}}},
                          {"q", {nullptr, e4m3, {0, 256}}},
                          {"scale", {nullptr, f32, {0, 2}}}}));
}

TEST_P(QuantizeHazards, K3EmptyRowsAndTensorsStillGetTheirScales) {
  for (const char* name : {"fbgemm_row", "te_1x128", "te_current", "te_delayed"}) {
    for (const Extents& shape : {Extents{2, 0, 40}, {2, 5, 0}, {0, 5, 40}, {2, 5, 40}}) {
      check({.op = {preset(name), true}, .x_keys = R"("shape": ["B", "M", "N"])"}, varied(bf16, shape));
    }
  }
  check({{preset("fbgemm_row")}}, varied(bf16, {3, 0}));
}

TEST_P(QuantizeHazards, K4SlicesBroadcastsAndOddAddressesEqualThePackedCopy) {
  const HostTensor x = varied(bf16, {20, 256});
  check({{preset("vllm_group")}, Layout::shifted, Layout::shifted}, x);
  // Each width of access between one element and sixteen bytes.
  check({.op = {preset("te_1x128"), true},
         .x_keys = R"("shape": [20, 256], "strides": [772, 1])",
         .keys = R"("q": {"align": 2})"},
        x);
  check({.op = {preset("fbgemm_row")},
         .x_keys = R"("shape": [20, 256], "align": 4)",
         .keys = R"("q": {"align": 4})"},
        x);

  HostTensor repeated = varied(bf16, {256});
  repeated = {bf16, {3, 256}, repeated.bytes + repeated.bytes + repeated.bytes};
  check({.op = {preset("fbgemm_row"), true}, .x_keys = R"("shape": [3, 256], "strides": [0, 1])"}, repeated);
}

TEST_P(QuantizeHazards, K4AViewThatDiffersFromTheSpecIsRefused) {
  const Kernel kernel = runtime().get_kernel(
      spec_for({.op = {preset("vllm_group")}, .x_keys = R"("shape": ["M", 256])"}, {{"x", {bf16}}}));
  const tools::Buffer x(4096, on_gpu());
  const tools::Buffer out(2048, on_gpu());
  out.fill(0xff);
  for (const Tensor& view :
       {Tensor{x.data(), bf16, {4, 256}, {512, 1}}, Tensor{x.data(), bf16, {4, 256}, {1, 4}},
        Tensor{x.data() + 2, bf16, {4, 256}}}) {
    EXPECT_THROW(
        kernel(
            {{"x", view}, {"q", {out.data(), e4m3, {4, 256}}}, {"scale", {out.data() + 1024, f32, {4, 2}}}}),
        InputError);
  }
  EXPECT_EQ(out.read(0, 2048), std::string(2048, '\xff'));
}

// dequantize, quantize, dequantize, with no wait between. One is held to a single SM while its successor has
// room to start, so a read ahead of the wait would meet the poison. scale_ub is the last element of x.
TEST_P(QuantizeHazards, K12AKernelSeesAllThatItsPredecessorWrote) {
  const Extents shape = {on_gpu() ? 1024 : 128, 1024};
  const std::string sizes = fmt::format("[{}]", fmt::join(shape, ", "));
  const auto dequantizer = [&](reference::Block block) {
    return runtime().get_kernel(fmt::format(R"({{"op": "dequantize", "q": {{"dtype": "e4m3", "shape": {}}},
        "scale": {{"block": {}}}, "out": {{"dtype": "f32"}}}})",
                                            sizes, block.json()));
  };
  HostTensor source = varied(e4m3, shape);
  source.bytes.back() = '\x58';
  const HostTensor x = reference::dequantize(source, scalar(0.3), kTensor, false, f32);
  const HostTensors inputs = {{"x", x}, {"scale_ub", scalar(values_of(x).back())}};

  for (const auto& [name, transpose] :
       {std::pair("fbgemm_row", false), {"deepgemm_1x128", true}, {"te_current", false}}) {
    SCOPED_TRACE(name);
    const reference::Quantize op{preset(name), transpose};
    HostTensors expected = reference::quantize(op, inputs);
    expected["out"] =
        reference::dequantize(expected.at("q"), expected.at("scale"), op.recipe.block, false, f32);
    const Kernel first = dequantizer(kTensor);
    const Kernel second = runtime().get_kernel(spec_for({op}, inputs));
    const Kernel third = dequantizer(op.recipe.block);

    for (const int slow : {0, 1}) {
      std::map<std::string, tools::Buffer> memory;
      std::map<std::string, Tensor> at;
      const auto place = [&](const std::string& key, const HostTensor& tensor) {
        const tools::Buffer& buffer = memory.try_emplace(key, tensor.bytes.size(), on_gpu()).first->second;
        buffer.write(0, tensor.bytes);
        at[key] = {buffer.data(), tensor.dtype, tensor.shape};
      };
      place("source", source);
      place("source_scale", scalar(0.3));
      place("x", poisoned(f32, shape));
      place("workspace", poisoned(f32, {static_cast<std::int64_t>(second.workspace_bytes())}));
      for (const auto& [key, tensor] : expected) place(key, poisoned(tensor.dtype, tensor.shape));
      at["scale_ub"] = {memory.at("x").data() + x.bytes.size() - 4, f32, {1}};
      const std::vector<OperandInfo> operands = second.operands();
      std::vector<Argument> arguments(operands.size());
      for (size_t i = 0; i < operands.size(); ++i) arguments[i] = {operands[i].name, at.at(operands[i].name)};

      first({{"q", at["source"]}, {"scale", at["source_scale"]}, {"out", at["x"]}}, nullptr,
            {.max_sms = 1 - slow});
      second.launch(arguments, nullptr, {memory.at("workspace").data(), second.workspace_bytes(), slow});
      third({{"q", at["q"]}, {"scale", at["scale"]}, {"out", at["out"]}});

      HostTensors actual = expected;
      for (auto& [key, tensor] : actual) tensor.bytes = memory.at(key).read(0, tensor.bytes.size());
      expect_same_bits(actual, expected);
    }
  }
}

KJ_TEST_ON_EACH_TARGET(QuantizeHazards);

}  // namespace
}  // namespace jit::test
