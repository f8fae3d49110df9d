#include <cmath>

#include <fmt/format.h>

#include "compiler/expression/functions.hpp"
#include "tests/kernels/expression/reference.hpp"
#include "tests/kernels/gemm/fixture.hpp"
#include "tests/kernels/quantize/fixture.hpp"

namespace jit::test {
namespace {

using enum DType;
using Values = std::vector<double>;

class Expressions : public OnEachTarget {
 protected:
  // For each place of the variables p, q and r, as the epilogue of a GEMM with one row.
  static Values evaluate(const std::string& text, const std::array<Values, 3>& variables) {
    const std::int64_t count = std::ssize(variables[0]);
    GemmSpec spec = gemm_of({1, 16}, {count, 16}, per_tensor(), per_tensor(), f32);
    spec.epilogue = "where(1, " + text + ", p + q + r)";
    for (const char* name : {"p", "q", "r"}) spec.inputs[name] = {f32, {count}};
    HostTensors inputs = make_inputs(spec);
    for (size_t i = 0; i < 3; ++i) inputs[{"pqr"[i]}] = tensor_of(f32, {count}, variables[i]);
    return values_of(run(Spec(spec).canonical(), inputs).at("out"));
  }
};

TEST_P(Expressions, EachFunctionIsWithinItsTolerance) {
  ASSERT_EQ(reference::operations().size(), std::size(kFunctions));
  std::array<Values, 3> variables;
  const Values special = {0, -0.0, 1, -1, 1e-20, 80, -200, 1e15, -1e15, INFINITY, -INFINITY, NAN};
  const auto add = [&](double p, double q, double r) {
    for (size_t i = 0; const double value : {p, q, r}) variables[i++].push_back(rounded_to(f32, value));
  };
  for (int i = -4096; i < 4096; ++i) add(i / 341.0, i % 7 - 0.5, i % 5);
  for (size_t i = 0; i < 12 * 12 * 12; ++i) add(special[i % 12], special[i / 12 % 12], special[i / 144]);

  for (const reference::Operation& operation : reference::operations()) {
    const std::string text = fmt::format(fmt::runtime(operation.pattern), "p", "q", "r");
    const Values got = evaluate(text, variables);
    for (size_t i = 0; i < got.size(); ++i) {
      const auto [p, q, r] = std::array{variables[0][i], variables[1][i], variables[2][i]};
      const double want = rounded_to(f32, operation.value(p, q, r));
      const bool right = std::isfinite(want) ? std::abs(got[i] - want) <= operation.tolerance(want)
                         : std::isnan(want)  ? std::isnan(got[i])
                                             : got[i] == want;
      ASSERT_TRUE(right) << fmt::format("{} is {}, not {}, at {}, {}, {}", text, got[i], want, p, q, r);
    }
  }
}

TEST_P(Expressions, RandomOnesMatchAPlainEvaluator) {
  constexpr int kExpressions = 40, kPlaces = 256;
  std::array<Values, 3> variables;
  for (unsigned i = 0; i < 3; ++i) variables[i] = values_of(random_tensor(f32, {kPlaces}, i, 2));
  std::mt19937 generator(1);
  int checked = 0;
  for (int round = 0; round < kExpressions; ++round) {
    const auto [text, estimate] = reference::random_expression(generator, 2 + round % 4);
    const Values got = evaluate(text, variables);
    for (int i = 0; i < kPlaces; ++i) {
      const auto [want, error] = estimate({variables[0][i], variables[1][i], variables[2][i]});
      // Near a pole or a step, or outside a function's domain, the estimate says nothing.
      if (!(error < 0.05 * (1 + std::abs(want)) && std::abs(want) < 1e30)) continue;
      ASSERT_NEAR(got[i], want, error) << text;
      ++checked;
    }
  }
  EXPECT_GT(checked, kExpressions * kPlaces / 2);
}

// A prologue must give the bits that its result gives as a plain x. This one does not keep the padding zero.
TEST_P(Expressions, APrologueQuantizesAsItsResultDoes) {
  constexpr std::int64_t kRows = 150, kCols = 136;
  const Extents shape = {2, kRows, kCols};
  const HostTensors given = {{"smooth", random_tensor(f32, {kCols}, 1)},
                             {"by_row", random_tensor(f16, {2, kRows, 1}, 2)},
                             {"shift", random_tensor(bf16, {kRows, kCols}, 3)}};
  const Values smooth = values_of(given.at("smooth")), by_row = values_of(given.at("by_row")),
               shift = values_of(given.at("shift"));
  const HostTensors others = {{"weight", random_tensor(bf16, {kCols}, 4)},
                              {"residual", random_tensor(bf16, shape, 5)},
                              {"row_counts", tensor_of(i32, {2}, {149, 3})}};
  int round = 0;
  for (const auto& [keys, layout] :
       {std::pair{R"("recipe": "fbgemm_row", "pad_to": 48)", Layout::dense},
        {R"("recipe": "vllm_group", "row_counts": {"dtype": "i32"})", Layout::scattered},
        {R"("recipe": "te_1x128", "transpose": true, "pad_to": 16, "pad_rows_to": 16)", Layout::pitched},
        {R"("recipe": "te_128x128", "transpose": true, "row_counts": {"dtype": "i32"})", Layout::dense},
        {R"("recipe": "te_current", "pad_rows_to": 32)", Layout::column_major},
        {R"("recipe": "mslk_row", "transpose": true)", Layout::column_major},
        {R"("recipe": "te_1x128", "norm": {}, "pad_to": 128)", Layout::dense},
        {R"("recipe": "fbgemm_row", "norm": {}, "residual": {})", Layout::dense}}) {
    SCOPED_TRACE(keys);
    const bool gated = round++ % 2 == 1;
    const Extents whole = {2, kRows, gated ? 2 * kCols : kCols};
    HostTensors fused = given;
    const Values x = values_of(fused["x"] = random_tensor(bf16, whole, 6));
    Values result(count_of(shape));
    for (size_t i = 0; i < result.size(); ++i) {
      const size_t row = i / kCols, col = i % kCols, at = row * whole[2] + col;
      const double own = gated ? rounded_to(f32, x[at] - x[at + kCols]) : x[at];
      const double scaled = rounded_to(f32, own * smooth[col]);
      result[i] = rounded_to(
          f32, rounded_to(f32, rounded_to(f32, scaled + by_row[row]) - shift[i % shift.size()]) + 1);
    }
    HostTensors plain = {{"x", tensor_of(bf16, shape, result)}};
    for (const auto& [name, tensor] : others) {
      if (std::string_view(keys).find(name == "weight" ? "norm" : name) != std::string_view::npos)
        fused[name] = plain[name] = tensor;
    }
    const std::string with_prologue = fmt::format(
        R"({{"op": "quantize", "x": {}, {}, "prologue": "{} * smooth + by_row - shift + 1",
            "inputs": {{"smooth": {}, "by_row": {}, "shift": {}}}}})",
        operand_json(bf16, whole, layout), keys, gated ? "(gate - up)" : "x",
        operand_json(f32, {kCols}, layout), operand_json(f16, {2, kRows, 1}, layout),
        operand_json(bf16, {kRows, kCols}, layout));
    expect_same_bits(run(with_prologue, fused), run(fmt::format(R"({{"op": "quantize", "x": {}, {}}})",
                                                                operand_json(bf16, shape, layout), keys),
                                                    plain));
  }
}

KJ_TEST_ON_EACH_TARGET(Expressions);

}  // namespace
}  // namespace jit::test
