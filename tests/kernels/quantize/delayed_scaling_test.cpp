#include <algorithm>
#include <cfloat>
#include <cmath>

#include <fmt/format.h>
#include <jit/ops.hpp>

#include "tests/kernels/quantize/delayed_reference.hpp"
#include "tests/kernels/quantize/fixture.hpp"
#include "tests/support/compiles.hpp"
#include "tests/support/errors.hpp"

namespace jit::test {
namespace {

using enum DType;
using reference::Update;

const std::string kNamedHistory = R"("history": {"shape": ["T", "L"]})";

HostTensors random_state(std::int64_t tensors, std::int64_t length) {
  return {{"history", random_tensor(f32, {tensors, length}, 1)},
          {"amax", random_tensor(f32, {tensors}, 2)},
          {"multiplier", random_tensor(f32, {tensors}, 3)}};
}

class DelayedScaling : public QuantizeFixture {
 protected:
  static void check_amax(const std::string& x_json, const HostTensor& x, const LaunchOptions& options = {}) {
    SCOPED_TRACE(x_json);
    expect_same_bits(
        run(R"({"op": "amax", "x": )" + x_json + '}', {{"x", x}, {"amax", scalar(FLT_MAX)}}, options),
        {{"amax", scalar(reference::amax(values_of(x)))}});
  }
};

TEST_P(DelayedScaling, QuantizeGivesTheCodesOfAWorkedExample) {
  const HostTensors inputs = {{"x", tensor_of(f32, {4}, {1, -0.5, NAN, -200})}, {"multiplier", scalar(4)}};
  const QuantizeCase test{{preset("te_delayed")}};
  expect_same_bits(reference::quantize(test.op, inputs),
                   {{"q", {e4m3, {4}, "\x48\xc0\x7f\xfe"}}, {"scale", scalar(0.25)}, {"amax", scalar(200)}});
  check(test, inputs);
}

TEST_P(DelayedScaling, QuantizeTakesAnyMultiplierAndReportsAnInfinity) {
  std::vector<double> values = values_of(varied(f32, {9, 136}));
  values[3] = NAN;
  values.back() = -HUGE_VAL;
  for (const double multiplier : {0.0, 1e-40, 0.3, double{FLT_MAX}}) {
    check({{{.block = kTensor, .rule = "delayed", .format = e5m2}, true, 16, 16}},
          {{"x", tensor_of(f16, {9, 136}, values)}, {"multiplier", scalar(multiplier)}});
  }
}

TEST_P(DelayedScaling, AGivenAmaxReplacesTheTensors) {
  const HostTensor x = varied(bf16, {136, 144});
  for (const std::string rule : {"multiplier", "divisor", "reciprocal"}) {
    for (const double amax : {0.0, 0.7, -3.0, 1e4, double{NAN}}) {
      check({{{kTensor, rule, 1e-4F}, rule == "multiplier"}}, {{"x", x}, {"amax", scalar(amax)}});
    }
  }
  check({{preset("te_current")}}, {{"x", x}, {"amax", scalar(9)}, {"scale_ub", scalar(2)}});
  // The quotient overflows.
  check({{{kTensor, "divisor", 1e-12F}}},
        {{"x", tensor_of(f32, {2}, {1e30, -INFINITY})}, {"amax", scalar(0)}});
}

TEST_P(DelayedScaling, AmaxInEveryLayout) {
  for (const auto& [dtype, layout] :
       {std::pair(bf16, Layout::dense), {f32, Layout::column_major}, {f16, Layout::scattered}}) {
    const HostTensor x = varied(dtype, {2, 3, 131, 264});
    check_amax(operand_json(dtype, x.shape, layout), x);
    check_amax(operand_json(dtype, x.shape, layout), x, {.max_sms = 3});
  }
}

TEST_P(DelayedScaling, AmaxOfEmptyAndNonFiniteTensors) {
  const std::vector<std::vector<double>> tensors = {{}, {-0.0}, {NAN}, {NAN, -2, 1}, {1, -HUGE_VAL}, {1e-45}};
  for (const auto& values : tensors) {
    check_amax(R"({"dtype": "f32", "shape": ["N"]})", tensor_of(f32, {std::ssize(values)}, values));
  }
}

TEST_P(DelayedScaling, UpdateGivesTheStateOfAWorkedExample) {
  const HostTensors inputs = {
      {"history", tensor_of(f32, {6, 3}, {7, 2, 99, 0, 0, 5, HUGE_VAL, 1, 1, 2, 1, 1, 0, 0, 0, 1, 1, 1})},
      {"amax", tensor_of(f32, {6}, {1, 0, 4, 8, 1e-40, HUGE_VAL})},
      {"multiplier", tensor_of(f32, {6}, {3, 3, 3, 3, 3, 3})}};
  const HostTensor history =
      tensor_of(f32, {6, 3}, {1, 7, 2, 0, 0, 0, 4, HUGE_VAL, 1, 8, 2, 1, 1e-40, 0, 0, HUGE_VAL, 1, 1});
  expect_same_bits(run(Update{.margin = 1}.spec(kNamedHistory), inputs),
                   {{"history", history}, {"multiplier", tensor_of(f32, {6}, {32, 3, 3, 28, FLT_MAX, 3})}});
  expect_same_bits(
      run(Update{.algorithm = "most_recent"}.spec(kNamedHistory), inputs),
      {{"history", history}, {"multiplier", tensor_of(f32, {6}, {448, 3, 112, 56, FLT_MAX, 3})}});
}

TEST_P(DelayedScaling, UpdateSkipsNan) {
  const HostTensors inputs = {
      {"history", tensor_of(f32, {1, 2}, {2, 9})}, {"amax", scalar(NAN)}, {"multiplier", scalar(3)}};
  EXPECT_EQ(values_of(run(Update().spec(kNamedHistory), inputs).at("multiplier"))[0], 224);
  EXPECT_EQ(
      values_of(run(Update{.algorithm = "most_recent"}.spec(kNamedHistory), inputs).at("multiplier"))[0], 3);
}

TEST_P(DelayedScaling, UpdateAtAnyLength) {
  for (const Update& update : {Update(), {e5m2, 24}, {e5m2, 3, "most_recent"}}) {
    for (const auto& [tensors, length] :
         {std::pair(0, 4), {3, 0}, {1, 1}, {70, 16}, {3, 256}, {3, 257}, {5, 1024}}) {
      SCOPED_TRACE(fmt::format("{} x {}", tensors, length));
      const HostTensors inputs = random_state(tensors, length);
      expect_same_bits(run(update.spec(kNamedHistory), inputs, {.max_sms = 4}), update(inputs));
    }
  }
}

TEST_P(DelayedScaling, UpdateTakesStrides) {
  const HostTensors inputs = random_state(5, 300);
  const std::string spec = Update().spec(R"("history": {"shape": [5, 300], "strides": [1, 7]},
                                            "amax": {"strides": [3]}, "multiplier": {"strides": ["S"]})");
  expect_same_bits(run(spec, inputs), Update()(inputs));
}

KJ_TEST_ON_EACH_TARGET(DelayedScaling);

std::string quantize(const std::string& rest) {
  return R"({"op": "quantize", "x": {"dtype": "bf16", "shape": ["M", 7168]}, )" + rest + '}';
}

TEST(DelayedScalingSpec, TypedSpecsAndDefaultsShareAHash) {
  const TensorSpec x{bf16, {"M", 7168}};
  const auto hash = [](const std::string& json) { return Spec::parse(json).hash(); };
  EXPECT_EQ(Spec(QuantizeSpec{
                     .x = x, .recipe = {.rule = "delayed"}, .multiplier = TensorSpec(), .amax = TensorSpec()})
                .hash(),
            hash(quantize(R"("recipe": "te_delayed")")));
  const Spec given = QuantizeSpec{.x = x, .recipe = {"te_current"}, .amax = TensorSpec()};
  EXPECT_EQ(given.hash(), hash(quantize(R"("recipe": "te_current", "amax": {})")));
  EXPECT_NE(given.hash(), hash(quantize(R"("recipe": "te_current")")));
  EXPECT_EQ(Spec(AmaxSpec{x}).hash(),
            hash(R"({"op": "amax", "x": {"dtype": "bf16", "shape": ["M", 7168]}})"));
  const TensorSpec history{.shape = {"T", "L"}};
  EXPECT_EQ(Spec(DelayedUpdateSpec{history}).hash(), hash(Update().spec(kNamedHistory)));
  EXPECT_EQ(Spec(DelayedUpdateSpec{history, e5m2, 2, "most_recent"}).hash(),
            hash(Update{e5m2, 2, "most_recent"}.spec(kNamedHistory)));
}

TEST(DelayedScalingSpec, RefusesKeysThatWouldHaveNoEffect) {
  const std::pair<std::string, std::string> cases[] = {
      {quantize(R"("recipe": {"rule": "delayed", "block": "row"})"), R"(needs the block "tensor")"},
      {quantize(R"("recipe": {"preset": "te_delayed", "pow2": true})"), "takes its multiplier as it is"},
      {quantize(R"("recipe": "te_delayed", "scale_ub": {})"), "takes its multiplier as it is"},
      {quantize(R"("recipe": "te_current", "multiplier": {})"), "needs the rule delayed"},
      {quantize(R"("recipe": "static", "amax": {})"), "takes its scale as it is"},
      {quantize(R"("recipe": "te_1x128", "amax": {})"), R"(needs the block "tensor")"},
      {Update{.margin = 25}.spec(kNamedHistory), "$.margin"},
      {Update{.algorithm = "mean"}.spec(kNamedHistory), "most_recent"}};
  for (const auto& test : cases) {
    EXPECT_TRUE(refuses([&] { Spec::parse(test.first); }, test.second));
  }
}

TEST_P(DelayedScaling, NeedsNoWorkspace) {
  for (const char* keys : {R"("recipe": "te_delayed")", R"("recipe": "te_current", "amax": {})"}) {
    EXPECT_EQ(runtime().get_kernel(quantize(keys)).workspace_bytes(), 0);
  }
}

TEST(DelayedScalingSpec, CompilesCleanlyForEachGpu) {
  for (const Target target : {Target::sm_89, Target::sm_90a, Target::sm_100, Target::sm_120}) {
    for (const std::string& spec :
         {quantize(R"("recipe": "te_delayed")"), quantize(R"("recipe": "te_delayed", "transpose": true)"),
          quantize(R"("recipe": "te_current", "amax": {})"), Update().spec(kNamedHistory),
          std::string(R"({"op": "amax", "x": {"dtype": "f32", "shape": ["M", "N"]}})")}) {
      expect_compiles_cleanly(spec, target);
    }
  }
}

}  // namespace
}  // namespace jit::test
