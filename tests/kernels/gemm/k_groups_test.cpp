#include "compiler/plan/planner.hpp"
#include "tests/kernels/gemm/plans_fixture.hpp"
#include "tests/kernels/quantize/fixture.hpp"
#include "tests/support/compiles.hpp"
#include "tests/support/errors.hpp"

// Groups that divide the summed axis, in quantize and in the GEMM.
namespace jit::test {
namespace {

using Ends = std::vector<double>;

GemmSpec in_groups(GemmSpec spec, i64 groups) {
  spec.k_ends = {DType::i32, {groups}};
  return spec;
}

GemmSpec weight_gradient(i64 m, i64 n, i64 groups) {
  GemmSpec spec = gemm_of({m, "K"}, {n, "K"}, per_block(1, 128, "gemm"), per_block(1, 128, "gemm"));
  spec.dims["K"].multiple_of = 128;
  return in_groups(spec, groups);
}

// Of a transposed view, if `turned`.
QuantizeSpec spreading(i64 rows, i64 groups, const char* preset, bool turned) {
  QuantizeSpec spec{{DType::bf16, {rows, "T"}}, {preset}};
  if (turned) spec.x.strides = {1, rows};
  spec.k_ends = {DType::i64, {groups}};
  return spec;
}

HostTensor spread_out(const HostTensor& x, const Ends& ends) {
  const i64 rows = x.shape[0], length = x.shape[1], spread = (ceil_div(length, 128) + std::ssize(ends)) * 128;
  const std::vector<double> values = values_of(x);
  std::vector<double> result(rows * spread);
  for (i64 group = 0, start = 0; group < std::ssize(ends); ++group) {
    const i64 end = std::min(static_cast<i64>(ends[group]), length);
    for (i64 row = 0; row < rows; ++row)
      std::copy_n(values.begin() + row * length + start, end - start,
                  result.begin() + row * spread + (start / 128 + group) * 128);
    start = end;
  }
  return tensor_of(DType::bf16, {rows, spread}, result);
}

using KGroups = GemmPlansFixture;

TEST_P(KGroups, QuantizeGivesTheBitsOfTheSpreadOutMatrix) {
  const std::pair<i64, Ends> cases[] = {{1300, {0, 1, 129, 129, 256, 1299, 1300}},
                                        {300, {128, 256, 256, 256, 270, 900, 901}},
                                        {0, {0, 0, 0, 0, 0, 0, 5}},
                                        {500, {0, 0, 0, 7, 7, 7, 100}}};
  for (const auto& [preset, turned] :
       {std::pair{"te_1x128", true}, {"te_128x128", true}, {"vllm_group", false}}) {
    for (const auto& [length, ends] : cases) {
      const HostTensor x = varied(DType::bf16, {136, length}), spread = spread_out(x, ends);
      const HostTensors inputs = {{"x", x}, {"k_ends", tensor_of(DType::i64, {7}, ends)}};
      const QuantizeSpec plain{{DType::bf16, {136, "T"}}, {preset}};
      expect_same_bits(run(Spec(spreading(136, 7, preset, turned)).canonical(), inputs),
                       run(Spec(plain).canonical(), {{"x", spread}}));
    }
  }
}

TEST_P(KGroups, EndsThatMakeNoSenseStayInBounds) {
  const Ends ends = {300, -5, 2e9, 7, -2e9};
  const HostTensors inputs = {{"x", varied(DType::bf16, {8, 300})},
                              {"k_ends", tensor_of(DType::i64, {5}, ends)}};
  for (const double code :
       values_of(run(Spec(spreading(8, 5, "te_1x128", true)).canonical(), inputs).at("q")))
    ASSERT_LE(std::abs(code), 448);  // Memory outside x would be NaN.
  check(weight_gradient(24, 40, 5), {{{"K", 1024}}, ends});
}

TEST_P(KGroups, EachFamilyOfPlansSumsEachGroupAlone) {
  GemmSpec rowwise = in_groups(gemm_of({264, 1152}, {272, 1152}, per_row(), per_row(), DType::f32), 6);
  rowwise.fast_accum = rowwise.accumulate = true;
  const Ends ends = {0, 130, 130, 130, 131, 384};
  for (const auto& [spec, dims] :
       {std::pair{weight_gradient(264, 272, 6), DimValues{{"K", 1152}}}, {rowwise, {}}}) {
    const Features features = {WITH(tile.teams > 1),
                               WITH(tile.warpgroups > 1),
                               WITH(tile.cluster_m > 1),
                               WITH(tile.cluster_n > 1),
                               WITH(tile.swap && tile.right == 112),
                               WITH(tile.resident > 1)};
    for (const std::string& plan : plans_with(spec, features)) {
      SCOPED_TRACE(plan);
      Runtime with_plan = runtime_with(spec, plan);
      check(spec, {dims, ends}, with_plan);
    }
  }
}

TEST_P(KGroups, OffTheFastPathAndWithHalfSteps) {
  check(in_groups(gemm_of({70, 601}, {33, 601}, per_block(1, 64), per_tensor()), 3), {{}, {129, 129, 230}});
}

KJ_TEST_ON_EACH_TARGET(KGroups);

TEST(KGroupsCompiles, ForEachKernel) {
  for (const Target target : {Target::sm_89, Target::sm_90a})
    expect_compiles_cleanly(Spec(weight_gradient(4096, 7168, 32)).canonical(), target);
  for (const bool turned : {false, true})
    expect_compiles_cleanly(Spec(spreading(4096, 32, "te_1x128", turned)).canonical(), Target::sm_90a);
  QuantizeSpec both_ways{{DType::bf16, {"T", 1536}}, {"te_1x128"}};
  both_ways.k_ends = {DType::i64, {32}};
  both_ways.transpose = true;
  both_ways.activation = "swiglu";
  expect_compiles_cleanly(Spec(both_ways).canonical(), Target::sm_90a);
}

TEST(KGroupsSpec, RefusesWhatCannotGoWithThem) {
  GemmSpec biased = weight_gradient(8, 8, 2), named = biased;
  biased.bias = {DType::f32};
  named.k_ends = {DType::i32, {"G"}};
  for (const auto& [spec, cause] : {std::pair{biased, R"($.bias)"},
                                    {named, "number of groups must be a number"},
                                    {in_groups(gemm_of({2, 8, 128}, {2, 8, 128}), 2), "needs a as [M, K]"}})
    EXPECT_TRUE(refuses([&, &spec = spec] { (void)Spec(spec); }, cause));
  EXPECT_TRUE(refuses([] { (void)Spec(spreading(8, 2, "te_current", true)); }, "blocks of 128 columns"));
}

}  // namespace
}  // namespace jit::test
