#include <fmt/format.h>

#include "compiler/backend/backends.hpp"
#include "compiler/plan/planner.hpp"
#include "tests/kernels/gemm/plans_fixture.hpp"
#include "tests/kernels/gemm/reference.hpp"
#include "tests/kernels/quantize/fixture.hpp"
#include "tests/support/compiles.hpp"

// Expressions that are too long to inline for each of a thread's elements.
namespace jit::test {
namespace {

using enum DType;

// With the same value.
std::string lengthened(const std::string& text) {
  std::string result = '(' + text + ')';
  for (int i = 0; i < 20; ++i) result += " * 2 * 0.5";
  return result;
}

GemmSpec lengthened(GemmSpec spec) {
  spec.epilogue = lengthened(spec.epilogue.value());
  return spec;
}

GemmSpec with_epilogue(std::int64_t rows, std::int64_t columns, std::int64_t depth, bool gated) {
  GemmSpec spec = gemm_of({rows, depth}, {gated ? 2 * columns : columns, depth});
  spec.fast_accum = true;
  spec.epilogue = gated ? reference::kGatedEpilogue : reference::kPlainEpilogue;
  spec.inputs = {
      {"by_column", {f32, {columns}}}, {"r", {bf16, {rows, columns}}}, {"by_row", {f16, {rows, 1}}}};
  return spec;
}

class LongExpressions : public GemmPlansFixture {};

TEST_P(LongExpressions, AnEpilogueIsExactInEachFamilyOfTiles) {
  const Features features = {WITH(tile.swap && tile.right == 24),    WITH(tile.swap && tile.mma_tiles > 1),
                             WITH(tile.swap && tile.right > 128),    WITH(!tile.swap && tile.right == 256),
                             WITH(!tile.swap && tile.mma_tiles > 1), WITH(!tile.swap && tile.right == 48),
                             WITH(tile.split > 1 && !tile.swap),     WITH(tile.teams > 1),
                             WITH(tile.panels == 0 && !tile.swap),   WITH(tile.defer)};
  for (const bool gated : {false, true}) {
    const GemmSpec plain = with_epilogue(299, 328, 784, gated), spec = lengthened(plain);
    const HostTensors inputs = make_inputs(plain);
    for (const std::string& plan : plans_with(spec, features)) {
      SCOPED_TRACE(plan);
      Runtime tuned = runtime_with(spec, plan);
      expect_exact(plain, inputs, multiply(spec, inputs, tuned));
    }
  }
}

// A K of 100 is off the fast path.
TEST_P(LongExpressions, AnEpilogueGivesTheFp8OutputOfItsShortTwin) {
  for (const auto& [rows, depth] : {std::pair{21, 256}, {150, 256}, {21, 100}, {150, 100}}) {
    GemmSpec spec = with_epilogue(rows, 264, depth, true);
    HostTensors inputs = make_inputs(spec);
    inputs.erase("out");
    spec.out = {};
    spec.recipe = {"vllm_group"};
    EXPECT_TRUE(run(Spec(lengthened(spec)).canonical(), inputs) == run(Spec(spec).canonical(), inputs))
        << rows << " by " << depth;
  }
}

std::string quantize_with(const std::string& prologue, std::string_view keys) {
  return fmt::format(
      R"({{"op": "quantize", "x": {{"dtype": "bf16", "shape": [144, 2048]}}, {}, "prologue": "{}",
                          "inputs": {{"r": {{"dtype": "f32", "shape": [2048]}}}}}})",
      keys, prologue);
}

constexpr std::string_view kQuantizeKeys[] = {R"("recipe": "te_current")",
                                              R"("recipe": "te_1x128", "transpose": true)",
                                              R"("recipe": "fbgemm_row", "norm": {})"};

TEST_P(LongExpressions, APrologueGivesTheBitsOfItsShortTwin) {
  for (const std::string_view keys : kQuantizeKeys) {
    HostTensors inputs = {{"x", random_tensor(bf16, {144, 2048}, 1)}, {"r", random_tensor(f32, {2048}, 2)}};
    if (keys.ends_with("{}")) inputs["weight"] = random_tensor(bf16, {2048}, 3);
    expect_same_bits(run(quantize_with(lengthened("x * r + 1"), keys), inputs),
                     run(quantize_with("x * r + 1", keys), inputs));
  }
}

KJ_TEST_ON_EACH_TARGET(LongExpressions);

// Compile time follows the size of the code, and a size can be tested on a busy host.
TEST(LongExpressionsCompile, P11_ToAFewCopiesAndWithNoSpill) {
  const auto expect_few_copies = [](const std::string& own, const auto& spec_with) {
    std::string longest = own + " * r";
    for (int i = 0; i < 63; ++i) longest += fmt::format(" + tanh({} * {} + r)", own, i + 2);
    const auto code_bytes = [](const Spec& spec) {
      const Plan plan = plan_for(spec, Target::sm_90a, variants_of(spec, Target::sm_90a).at(0));
      return Nvrtc::get().compile(emit(spec, plan, Target::sm_90a)).code.size();
    };
    constexpr size_t kCopyBytes = size_t{16} * 253;
    EXPECT_LT(code_bytes(Spec::parse(spec_with(longest))),
              code_bytes(Spec::parse(spec_with(own + " * r"))) + 16 * kCopyBytes);
    expect_compiles_cleanly(spec_with(longest), Target::sm_90a);
  };
  for (const std::int64_t depth : {4096, 100}) {
    expect_few_copies("y", [&](const std::string& text) {
      GemmSpec spec = gemm_of({4096, depth}, {4096, depth}, per_block(1), per_block(128));
      spec.epilogue = text;
      spec.inputs = {{"r", {bf16, {4096, 4096}}}};
      return std::string(Spec(spec).canonical());
    });
  }
  for (const std::string_view keys : kQuantizeKeys)
    expect_few_copies("x", [&](const std::string& text) { return quantize_with(text, keys); });
}

}  // namespace
}  // namespace jit::test
