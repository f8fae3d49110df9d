#include <cmath>
#include <numeric>
#include <set>

#include <gmock/gmock.h>

#include "tests/support/errors.hpp"
#include "tests/support/program.hpp"
#include "tests/support/targets.hpp"
#include "tests/support/tensors.hpp"
#include "tools/kernjit/bench/indices.hpp"
#include "tools/kernjit/bench/moe_check.hpp"
#include "tools/kernjit/bench/random_weights.hpp"
#include "tools/kernjit/bench/suite.hpp"

namespace jit::test {
namespace {

using DType::bf16, DType::e4m3, DType::f16, DType::f32, DType::i32;
using tools::HostTensors;

constexpr tools::MoeLayer kSmall{.experts = 6, .hidden = 384, .inner = 256, .top_k = 3};

std::vector<OperandInfo> operands_of(const Spec& spec, i64 rows = 1) {
  return spec.operands(tools::sample_dims(spec, rows));
}

std::vector<i64> drawn(const Spec& spec, std::string_view name, size_t set = 0) {
  const std::vector<OperandInfo> all = operands_of(spec);
  return tools::random_indices(spec, *std::ranges::find(all, name, &OperandInfo::name), all, set);
}

std::vector<std::string> shapes_of(const tools::Suite& suite) {
  std::vector<std::string> shapes;
  for (const tools::Case& which : suite.cases) shapes.push_back(which.shape);
  return shapes;
}

TEST(MoeSuites, StandApartAndOnlyTheDrawnOneFollowsTheSeed) {
  const std::vector<tools::Suite> suites = tools::moe_suites(1);
  for (size_t i = 0; const auto& [name, rows] : {std::pair{"moe", 14}, {"moe-between", 40}, {"route", 6}}) {
    EXPECT_EQ(Manifest::parse(Program()({"bench", "--suite", name, "--manifest"}).out).items.size(), rows);
    EXPECT_FALSE(suites[i].in_all);
    EXPECT_EQ(shapes_of(suites[i]) != shapes_of(tools::moe_suites(2)[i]), i == 1);
    ++i;
  }
}

TEST(PackedSuites, ListTheirSpecs) {
  for (const auto& [name, rows] : {std::pair{"gemm4", 15}, {"moe4", 14}, {"between4", 50}})
    EXPECT_EQ(Manifest::parse(Program()({"bench", "--suite", name, "--manifest"}).out).items.size(), rows);
}

TEST(MoeWorkloads, TheChosenExpertsOfAllSetsOutgrowL2) {
  const auto sets = [](const Spec& spec) { return tools::count_of_sets(spec, operands_of(spec)); };
  const tools::MoeLayer qwen{.experts = 128, .hidden = 2048, .inner = 768, .top_k = 8};
  EXPECT_EQ(sets(qwen.spec(1)), 6);  // Of 38 MB each.
  EXPECT_EQ(sets(qwen.spec(8192)), 4);
  EXPECT_EQ(sets(tools::MoeLayer{.experts = 256, .hidden = 7168, .inner = 2048, .top_k = 8}.spec(1)), 1);
}

TEST(MoeWorkloads, TokensDrawDistinctExpertsUniformlyAndAnewInEachSet) {
  MoeSpec spec = kSmall.spec(4000);
  for (const i64 experts : {6, 24}) {
    if (experts != kSmall.experts) spec.expert_map = TensorSpec{i32, {experts}};
    const std::vector<i64> ids = drawn(spec, "ids");
    for (auto row = ids.begin(); row != ids.end(); row += 3) ASSERT_EQ(std::set(row, row + 3).size(), 3);
    EXPECT_EQ(std::ranges::min(ids), 0);
    EXPECT_EQ(std::ranges::max(ids), experts - 1);
    for (i64 id = 0; id < experts; ++id) EXPECT_NEAR(std::ranges::count(ids, id) * experts, 12000, 2000);
    EXPECT_NE(ids, drawn(spec, "ids", 1));
  }
}

TEST(MoeWorkloads, TheMapHoldsEachExpertOnce) {
  MoeSpec spec = kSmall.spec(1);
  spec.expert_map = TensorSpec{i32, {8}};
  EXPECT_THAT(drawn(spec, "expert_map"), testing::ElementsAre(0, 1, 2, 3, 4, 5, -1, -1));
  spec.expert_map = TensorSpec{i32, {"all"}};
  EXPECT_THAT(drawn(spec, "expert_map"), testing::ElementsAre(0, 1, 2, 3, 4, 5));
  spec.expert_map = TensorSpec{i32, {1}};  // Fewer than a token chooses.
  EXPECT_THAT(drawn(spec, "ids"), testing::ElementsAre(0, 0, 0));
}

class MoeBench : public OnEachTarget {
 protected:
  // All operands after a launch, with inputs such as a Workload has.
  static HostTensors launched(const Spec& spec) {
    HostTensors tensors;
    const std::vector<OperandInfo> all = operands_of(spec);
    for (unsigned seed = 0; const OperandInfo& operand : all) {
      if (operand.access != Access::read || tensors.contains(operand.name)) continue;
      if (const auto weights = tools::RandomWeights::of(spec, operand.name)) {
        const HostTensors packed = weights->pack(runtime());
        tensors[operand.name] = packed.at("packed");
        tensors[operand.name + "_scale"] = packed.at("packed_scale");
        continue;
      }
      std::vector<double> values;
      if (operand.dtype >= i32) {
        std::ranges::copy(tools::random_indices(spec, operand, all), std::back_inserter(values));
      } else {
        const tools::Noise noise = tools::noise_for(spec, operand, all);
        values = values_of(random_tensor(f32, operand.shape, ++seed, noise.deviation));
        for (double& value : values) value += noise.mean;
      }
      tensors[operand.name] = tensor_of(operand.dtype, operand.shape, values);
    }
    tensors.merge(run(spec.canonical(), tensors));
    return tensors;
  }

  static tools::ReadOperand reader(HostTensors tensors) {
    return [tensors = std::move(tensors)](std::string_view name, i64 offset, i64 bytes) {
      return tensors.at(std::string(name)).bytes.substr(offset, bytes);
    };
  }

  static HostTensors with_last(HostTensors tensors, const std::string& name, double value) {
    HostTensor& tensor = tensors.at(name);
    std::vector<double> values = values_of(tensor);
    values.back() = value;
    tensor = tensor_of(tensor.dtype, tensor.shape, values);
    return tensors;
  }

  static auto is_wrong() { return testing::ThrowsMessage<Error>(testing::HasSubstr("wrong output")); }
};

TEST_P(MoeBench, TheLayersCheckTellsRightFromWrong) {
  for (const i64 tokens : {1, 7, 40}) {
    tools::MoeLayer layer = kSmall;
    layer.mxfp4 = tokens == 7;
    const HostTensors right = launched(layer.spec(tokens));
    EXPECT_LT(tools::check_moe(layer, tokens, reader(right)), 0.02);
    for (const HostTensors& wrong : {with_last(right, "weights", 0), with_last(right, "out", NAN)})
      EXPECT_THAT([&] { tools::check_moe(layer, tokens, reader(wrong)); }, is_wrong());
  }
}

TEST_P(MoeBench, RandomWeightsAreWhatTheirRowsSay) {
  for (const DType dtype : {bf16, f16, f32, e4m3}) {
    const bool nvfp4 = dtype == e4m3;
    const Spec spec = GemmSpec{
        .a = {bf16, {1, 256}},
        .out = {f32},
        .b_packing = PackingSpec{
            nvfp4 ? "nvfp4" : "int4", kPackingVersion, {9, 256}, nvfp4 ? 16 : 64, dtype, dtype == f16}};
    const HostTensors tensors = launched(spec);
    const std::vector<double> a = values_of(tensors.at("a"));
    for (i64 row = 0; const double got : values_of(tensors.at("out"))) {
      const std::vector<float> weights = tools::RandomWeights::of(spec, "b").value().row(row++);
      const double sum = std::inner_product(a.begin(), a.end(), weights.begin(), 0.0);
      EXPECT_NEAR(got, sum, 5e-3);
    }
  }
}

TEST_P(MoeBench, TheRoutersCheckTellsRightFromWrong) {
  const RouteSpec softmax{.logits = {bf16, {128, 128}}, .top_k = 8, .renormalize = true};
  const RouteSpec grouped{.logits = {f32, {128, 256}},
                          .top_k = 8,
                          .scoring = "sigmoid",
                          .bias = TensorSpec{f32},
                          .groups = 8,
                          .top_groups = 4,
                          .scale = 2.5F};
  for (const RouteSpec& spec : {softmax, grouped}) {
    const HostTensors right = launched(spec);
    EXPECT_LT(tools::check_route(spec, 128, reader(right)), 1e-6);
    const double repeated = values_of(right.at("ids")).rbegin()[1];
    for (const HostTensors& wrong :
         {with_last(right, "weights", 0), with_last(right, spec.bias ? "bias" : "logits", 9),
          with_last(right, "ids", -1), with_last(right, "ids", repeated)})
      EXPECT_THAT([&] { tools::check_route(spec, 128, reader(wrong)); }, is_wrong());
  }
}

TEST_P(MoeBench, AWorkloadNeitherOverflowsNorSaturates) {
  MoeSpec half = kSmall.spec(4);
  half.x.dtype = f16;
  const GemmSpec cast{.a = {e4m3, {4, 1024}},
                      .b = {e4m3, {256, 1024}},
                      .a_scale = {"row"},
                      .b_scale = {"row"},
                      .out = {e4m3},
                      .recipe = RecipeSpec{"static"}};
  for (const auto& [spec, limit] : {std::pair<Spec, double>{half, 10}, {cast, 448}}) {
    const std::vector<double> out = values_of(launched(spec).at("out"));
    EXPECT_THAT(out, testing::Each(testing::DoubleNear(0, limit - 1)));
    EXPECT_GT(std::ranges::max(out), limit / 20);
  }
}

KJ_TEST_ON_EACH_TARGET(MoeBench);

TEST(GpuMoeBench, TunesALayerItsRouterAndAGemmWithARecipe) {
  if (const std::string reason = why_unavailable("cuda"); !reason.empty()) GTEST_SKIP() << reason;
  MoeSpec layer = kSmall.spec(100);
  layer.expert_map = TensorSpec{i32, {12}};
  const GemmSpec cast{.a = {e4m3, {24, 1024}},
                      .b = {e4m3, {256, 1024}},
                      .a_scale = {"row"},
                      .b_scale = {"row"},
                      .out = {e4m3},
                      .recipe = RecipeSpec{"mslk_row"}};
  // Among so many scales some are near a power of two, and plans that split K put them on either side.
  const GemmSpec powers{.a = {e4m3, {64, 8192}},
                        .b = {e4m3, {2048, 8192}},
                        .a_scale = {"row"},
                        .b_scale = {"row"},
                        .out = {e4m3},
                        .fast_accum = true,
                        .recipe = RecipeSpec{"te_1x128"}};
  tools::MoeLayer packed = kSmall;
  packed.mxfp4 = true;
  for (const Spec& spec : {Spec(layer), Spec(packed.spec(20)),
                           Spec(RouteSpec{.logits = {f32, {8, 64}}, .top_k = 2}), Spec(cast), Spec(powers)}) {
    const Program kernjit;
    write_file(kernjit / "spec.json", spec.canonical());
    const Outcome outcome = kernjit({"tune", "spec.json", "--candidates", "3"});
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_TRUE(holds(outcome.out, "us with"));
  }
}

}  // namespace
}  // namespace jit::test
