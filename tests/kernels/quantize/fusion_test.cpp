#include <algorithm>

#include <fmt/format.h>

#include "tests/kernels/quantize/fixture.hpp"
#include "tests/support/compiles.hpp"
#include "tests/support/errors.hpp"

namespace jit::test {
namespace {

using enum DType;

class QuantizeFusion : public QuantizeFixture {
 protected:
  static void check_swiglu(QuantizeCase test, DType dtype, const Extents& shape) {
    test.op.swiglu = true;
    check(test, random_tensor(dtype, shape, 1, 3));
  }

  static void check_norm(QuantizeCase test, DType dtype, const Extents& shape, bool residual,
                         HostTensors inputs = {}) {
    test.op.norm = {.eps = residual ? 1e-5F : 0.25F, .one_plus = !residual};
    inputs["x"] = varied(dtype, shape);
    inputs.try_emplace("weight", random_tensor(dtype, {shape.back()}, 2));
    if (residual) inputs["residual"] = random_tensor(dtype, shape, 3);
    check(test, inputs);
  }
};

TEST_P(QuantizeFusion, SwigluUnderEachPreset) {
  for (const reference::Recipe& recipe : reference::presets()) check_swiglu({{recipe}}, bf16, {150, 2 * 264});
}

TEST_P(QuantizeFusion, SwigluInEachLayout) {
  check_swiglu({{preset("fbgemm_row"), false, 16}, Layout::scattered}, f16, {2, 9, 2 * 131});
  check_swiglu({{preset("vllm_group")}, Layout::column_major}, bf16, {136, 2 * 136});
  check_swiglu({{preset("te_1x128"), true, 16, 16}}, f32, {140, 2 * 148});
  check_swiglu({.op = {preset("te_current")}, .x_keys = R"("shape": [64, 2], "strides": [1, 65])"}, bf16,
               {64, 2});
  check_swiglu({{preset("mslk_row")}}, bf16, {3, 2 * 40000});
  check_swiglu({.op = {preset("fbgemm_row")},
                .x_keys = R"("shape": ["M", "K"])",
                .keys = R"("dims": {"K": {"multiple_of": 2}})"},
               bf16, {5, 2 * 99});
}

TEST_P(QuantizeFusion, NormUnderEachPresetThatStaysInARow) {
  bool residual = false;
  for (const char* name : {"fbgemm_row", "mslk_row", "vllm_group", "te_1x128", "static", "te_delayed"})
    check_norm({{preset(name)}}, bf16, {7, 2112}, residual = !residual);
}

TEST_P(QuantizeFusion, NormOfAnyLengthAndLayout) {
  check_norm({{preset("fbgemm_row")}}, bf16, {600, 8}, true);
  check_norm({{preset("te_1x128")}}, f16, {3, 40}, false);
  check_norm({{preset("fbgemm_row")}}, bf16, {2, 32768}, true);
  check_norm({{preset("vllm_group")}, Layout::column_major}, f32, {5, 9000}, true);
  check_norm({{preset("te_1x128"), false, 256, 4}, Layout::scattered, Layout::shifted}, bf16, {2, 5, 301},
             true, {{"row_counts", tensor_of(i32, {2}, {2, 9})}, {"weight", random_tensor(f32, {301}, 4)}});
}

TEST_P(QuantizeFusion, NormWithNoRecipeGivesItsResult) {
  for (const auto& [dtype, result, columns, layout] : {std::tuple{bf16, bf16, 2112, Layout::dense},
                                                       {f16, f16, 301, Layout::scattered},
                                                       {f32, bf16, 40, Layout::pitched},
                                                       {f32, f32, 9000, Layout::dense}}) {
    const Extents shape = {7, columns};
    const Extents padded = {7, (columns + 15) / 16 * 16};
    const std::string spec = fmt::format(
        R"({{"op": "quantize", "x": {}, "recipe": "none", "norm": {{"eps": 0.25}}, "residual": {{}}, "q": {},
             "pad_to": 16, "row_counts": {{"dtype": "i32"}}}})",
        operand_json(dtype, shape, layout), operand_json(result, padded, layout));
    SCOPED_TRACE(spec);
    const HostTensors inputs = {{"x", varied(dtype, shape)},
                                {"weight", random_tensor(dtype, {columns}, 2)},
                                {"residual", random_tensor(dtype, shape, 3)},
                                {"row_counts", tensor_of(i32, {}, {6})},
                                {"q", poisoned(result, padded)}};
    const HostTensors outputs = run(spec, inputs);
    const auto expected = [&, result = result](double nudge) {
      const HostTensors produced = reference::produce({.norm = reference::Norm{0.25F}}, inputs, nudge);
      EXPECT_EQ(outputs.at("residual"), produced.at("residual"));
      return values_of(tensor_of(result, shape, values_of(produced.at("x"))));
    };
    const std::vector<double> low = expected(1 - 1e-5);
    const std::vector<double> high = expected(1 + 1e-5);
    ASSERT_EQ(outputs.size(), 2U);
    for (std::int64_t i = 0; const double value : values_of(outputs.at("q"))) {
      const std::int64_t row = i / padded[1];
      const std::int64_t column = i++ % padded[1];
      const std::int64_t at = row * columns + column;
      const bool held = row < 6 && column < columns;
      ASSERT_GE(value, held ? std::min(low[at], high[at]) : 0) << row << ", " << column;
      ASSERT_LE(value, held ? std::max(low[at], high[at]) : 0) << row << ", " << column;
    }
  }
}

KJ_TEST_ON_EACH_TARGET(QuantizeFusion);

std::string spec_with(std::string_view shape, std::string_view recipe, std::string_view keys) {
  return fmt::format(R"({{"op": "quantize", "x": {{"dtype": "bf16", "shape": {}}}, "recipe": "{}", {}}})",
                     shape, recipe, keys);
}

TEST(QuantizeFusionSpec, CompilesCleanly) {
  for (const Target target : kGpuTargets) {
    const char* recipe = target == Target::sm_90a ? "fbgemm_row" : "te_1x128";
    expect_compiles_cleanly(spec_with("[4096, 8192]", recipe, R"("norm": {}, "residual": {})"), target);
    expect_compiles_cleanly(spec_with("[4096, 7168]", recipe, R"("activation": "swiglu")"), target);
    expect_compiles_cleanly(spec_with("[4096, 8192]", "none", R"("norm": {}, "residual": {})"), target);
  }
}

TEST(QuantizeFusionSpec, HasOneFormForNoRecipe) {
  QuantizeSpec typed{.x = {bf16, {4, 8}}, .recipe = {.preset = "none"}, .norm = NormSpec{}};
  const Spec parsed = Spec::parse(spec_with("[4, 8]", "None", R"("norm": {})"));
  EXPECT_EQ(Spec(typed).canonical(), parsed.canonical());
  EXPECT_EQ(Spec::parse(parsed.canonical()).hash(), parsed.hash());
  typed.recipe.pow2 = true;
  EXPECT_TRUE(refuses([&] { return Spec(typed); }, "has no fields"));
}

TEST(QuantizeFusionSpec, RefusesWhatItCannotFuse) {
  for (const auto& [shape, recipe, keys, message] :
       {std::array{"[4, 7]", "fbgemm_row", R"("activation": "swiglu")", "7 must be even"},
        {R"([4, "K"])", "fbgemm_row", R"("activation": "swiglu")", "multiple_of"},
        {"[4, 8]", "fbgemm_row", R"("activation": "gelu")", "swiglu"},
        {"[4, 8]", "fbgemm_row", R"("activation": "swiglu", "prologue": "x")", "either"},
        {"[4, 8]", "fbgemm_row", R"("residual": {})", R"(needs "norm")"},
        {"[4, 8]", "fbgemm_row", R"("norm": {}, "transpose": true)", "transpose"},
        {"[4, 8]", "none", R"("pad_to": 16)", R"(needs "norm")"},
        {"[4, 8]", "none", R"("norm": {}, "scale_ub": {})", "no scales"},
        {"[4, 8]", "none", R"("norm": {}, "q": {"dtype": "e4m3"})", "bf16"},
        {"[4, 8]", "none", R"("norm": {}, "transpose": true)", "transpose"},
        {"[4, 8]", "te_128x128", R"("norm": {})", "needs the block"},
        {"[4, 8]", "te_current", R"("norm": {})", "needs the block"},
        {R"([4, "K"])", "fbgemm_row", R"("norm": {})", "fixed length"},
        {"[4, 32769]", "fbgemm_row", R"("norm": {})", "at most 32768"}}) {
    const std::string spec = spec_with(shape, recipe, keys);
    EXPECT_TRUE(refuses([&] { Spec::parse(spec); }, message)) << spec;
  }
}

}  // namespace
}  // namespace jit::test
