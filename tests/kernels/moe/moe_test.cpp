#include <regex>

#include "compiler/ops/pack4/packing.hpp"
#include "compiler/plan/plan_name.hpp"
#include "compiler/plan/planner.hpp"
#include "tests/kernels/moe/case.hpp"
#include "tests/support/compiles.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/targets.hpp"

namespace jit::test {
namespace {

using enum DType;
using Ids = std::vector<double>;
using tools::HostTensors;

// Through all of `experts`, out of step with a token's choices.
Ids spread(int count, int experts) {
  Ids ids(count);
  for (int i = 0; i < count; ++i) ids[i] = (i * 5 + i / 7) % experts;
  return ids;
}

class Moe : public OnEachTarget {
 protected:
  // A launch on one SM sorts in another order, and must give the same bits.
  static void check(const MoeCase& layer, const Ids& ids, const Ids& expert_map = {}) {
    const std::string spec = Spec(layer.spec).canonical();
    SCOPED_TRACE(spec);
    HostTensors inputs = layer.inputs(ids, expert_map);
    inputs["out"] = poisoned(inputs.at("x").dtype, inputs.at("x").shape);
    const HostTensor out = run(spec, inputs).at("out");
    reference::expect_moe(layer.spec, layer.recipe, inputs, out);
    EXPECT_TRUE(run(spec, inputs, {.max_sms = 1}).at("out") == out);
  }
};

TEST_P(Moe, BlockScalesWithAnyNumberOfTokens) {
  const MoeCase layer({6, 256, 128, 2}, "vllm_group");
  for (const int tokens : {0, 1, 9, 70, 300, 1500}) check(layer, spread(2 * tokens, 6));
}

TEST_P(Moe, EachKindOfScale) {
  for (const char* preset : {"fbgemm_row", "te_current", "static"}) {
    MoeCase layer({5, 144, 80, 3}, preset, f16);
    layer.spec.w1_scale = {.block = "tensor", .shape = {5}};
    layer.spec.w2_scale = {"row"};
    layer.spec.fast_accum = true;
    check(layer, spread(3 * 11, 5));
  }
}

// y lies within what held the first result, or reaches past it. The last expert is too wide for this.
TEST_P(Moe, WideExpertsAreQuantizedInPlace) {
  for (const char* preset : {"fbgemm_row", "te_current"}) {
    for (const MoeCase::Sizes sizes : {MoeCase::Sizes{3, 64, 5008, 2}, {3, 272, 336, 2}, {2, 101, 299, 2}})
      check(MoeCase(sizes, preset), spread(2 * 150, 4));
  }
  for (const int inner : {16384, 16400}) check(MoeCase({2, 32, inner, 1}, "fbgemm_row", f32), spread(3, 2));
}

TEST_P(Moe, RunsOfOtherLengths) {
  for (const std::int64_t run : {64, 256}) {
    MoeCase layer({3, 256, 2304, 2}, "vllm_group");
    layer.spec.recipe.block = std::array<std::int64_t, 2>{1, run};
    layer.recipe.block = {1, run};
    check(layer, spread(2 * 70, 3));
  }
}

TEST_P(Moe, SlicesThat128DoesNotDivide) {
  check(MoeCase({4, 320, 176, 2}, "vllm_group"), spread(40, 4));
  check(MoeCase({4, 101, 75, 2}, "te_1x128"), spread(40, 4));
}

TEST_P(Moe, AnEpilogueWithInputsAndBiases) {
  for (const std::vector<Size>& gain : {std::vector<Size>{96}, {3, 96}}) {
    MoeCase layer({3, 128, 96, 2}, "vllm_group");
    layer.use_squared_relu(gain);
    layer.spec.w1_bias = layer.spec.w2_bias = {bf16};
    check(layer, spread(30, 3));
  }
}

TEST_P(Moe, BadIdsAddNothing) {
  MoeCase layer({4, 128, 64, 3}, "vllm_group");
  layer.spec.ids.dtype = i64;
  const Ids ids = {-1, -1, -1, 2, 2, 4, 0x1p32, 0, -0x1p32, 3, -7, 1};
  check(layer, ids);
  Ids many;
  for (int i = 0; i < 60; ++i) many.insert(many.end(), ids.begin(), ids.end());
  check(layer, many);
  check(layer, Ids(6, -1));
}

TEST_P(Moe, AnExpertMapLeavesOtherRanksExpertsOut) {
  MoeCase layer({2, 128, 64, 4}, "fbgemm_row");
  layer.spec.expert_map = {i32, {6}};
  check(layer, spread(48, 8), {-1, 1, -1, 0, 2, -1});
}

TEST_P(Moe, SkewedRoutingAmongTheMostExperts) {
  const MoeCase layer({1024, 32, 32, 16}, "vllm_group");
  check(layer, Ids(16 * 40, 1023));
  check(layer, spread(16 * 3, 1024));
}

TEST_P(Moe, TheMostChoicesOfAToken) {
  for (const int choices : {22, 32})
    check(MoeCase({40, 32, 32, choices}, "vllm_group"), spread(choices * 5, 40));
}

TEST_P(Moe, SeveralBlocksShareTheSort) {
  check(MoeCase({300, 32, 32, 16}, "vllm_group"), spread(16 * 401, 301));
}

// K is long enough to be split among blocks.
TEST_P(Moe, TheOrderOfTheSortChangesNoBit) {
  check(MoeCase({2, 2048, 128, 2}, "vllm_group"), spread(2 * 260, 2));
}

KJ_TEST_ON_EACH_TARGET(Moe);

const MoeCase::Sizes kQwen = {128, 2048, 768, 8}, kDeepSeek = {256, 7168, 256, 8},
                     kMixtral = {8, 4096, 14336, 2};

TEST(MoeSpec, TemporariesStayNearTheRoutedRows) {
  for (const auto& sizes : {kQwen, kDeepSeek, kMixtral}) {
    std::vector<MoeSpec> specs;
    for (const char* preset : {"vllm_group", "fbgemm_row", "te_current", "static"})
      specs.push_back(MoeCase(sizes, preset).spec);
    MoeSpec& packed = specs.emplace_back(specs[0]);
    packed.w1_packing = PackingSpec{"mxfp4", kPackingVersion, packed.w1.shape};
    packed.w1 = {};
    packed.w1_scale = {};
    for (const Spec spec : specs) {
      for (const std::int64_t tokens : {1, 8192}) {
        const size_t bytes = spec.parsed().op->workspace(Target::sm_90a).bytes({&tokens, 1});
        EXPECT_LE(bytes, 1.25 * tokens * sizes.top_k * (3 * sizes.hidden + sizes.inner)) << spec.canonical();
      }
    }
  }
}

TEST(MoeSpec, NoSumsOrderDependsOnTheRow) {
  const Spec spec = MoeCase({8, 7168, 256, 2}, "vllm_group").spec;
  const auto offers = [&](const char* pattern) {
    return std::ranges::any_of(
        ranked_candidates(spec, Target::sm_90a, {200, 200}),
        [&](const Candidate& plan) { return std::regex_search(plan.name, std::regex(pattern)); });
  };
  EXPECT_TRUE(offers("split="));
  EXPECT_FALSE(offers(R"(wgmma \d+x\d+ (?!swapped)[^+]*split=[3-8])"));
}

TEST(MoeSpec, ATuningMayNameAnyLegalPairOfTilesWithARepeatableSum) {
  const Spec spec = MoeCase(kQwen, "vllm_group").spec;
  const auto follows = [&](const std::string& name) {
    Tuning tuning;
    tuning.choose(spec, Target::sm_90a, {1, 1}, name);
    return chosen_settings(plan_for(spec, Target::sm_90a, {1, 1}, tuning).name) == name;
  };
  const std::string for_many = chosen_settings(chosen_candidate(spec, Target::sm_90a, {8192, 8192}).name);
  const std::string up = for_many.substr(0, for_many.find(" + "));
  EXPECT_TRUE(follows(for_many));
  EXPECT_TRUE(follows(up + " + wgmma 64x64 split=2"));
  EXPECT_FALSE(follows(up + " + wgmma 64x64 split=3"));
  EXPECT_FALSE(follows(up));
}

TEST(MoeSpec, TheDefaultEpilogueIsSwiglu) {
  MoeCase layer({2, 128, 64, 1}, "vllm_group");
  const std::string hash = Spec(layer.spec).hash();
  layer.spec.epilogue = "(silu(gate))*up";
  EXPECT_EQ(Spec(layer.spec).hash(), hash);
  layer.spec.epilogue = "y";
  layer.spec.w1.shape[1] = 64;
  const Spec plain = layer.spec;
  EXPECT_EQ(Spec::parse(plain.canonical()).hash(), plain.hash());
}

TEST(MoeSpec, RefusalsNameTheCause) {
  const auto refused = [](auto change, const char* cause) {
    MoeSpec spec = MoeCase({4, 128, 64, 2}, "vllm_group").spec;
    change(spec);
    return refuses([&] { (void)Spec(spec); }, cause);
  };
  EXPECT_TRUE(refused([](MoeSpec& s) { s.w2.shape[2] = 128; }, "make [4, 128, 64]"));
  EXPECT_TRUE(refused([](MoeSpec& s) { s.w1.shape[2] = 64; }, "x makes H 128"));
  EXPECT_TRUE(refused([](MoeSpec& s) { s.w1.shape[0] = 1025; }, "from 1 to 1024"));
  EXPECT_TRUE(refused([](MoeSpec& s) { s.ids.shape[1] = 33; }, "from 1 to 32"));
  EXPECT_TRUE(refused([](MoeSpec& s) { s.ids.shape[0] = 3; }, "a row for each token"));
  EXPECT_TRUE(refused([](MoeSpec& s) { s.recipe = {"te_128x128"}; }, "the block of tokens"));
  EXPECT_TRUE(refused([](MoeSpec& s) { s.recipe = {"te_delayed"}; }, "no delayed scaling"));
  EXPECT_TRUE(
      refused([](MoeSpec& s) { s.recipe = {"te_current"}, s.batch_invariant = true; }, "$.batch_invariant"));
  EXPECT_TRUE(refused([](MoeSpec& s) { s.h_scale.emplace(); }, "needs the rule static"));
  EXPECT_TRUE(refused([](MoeSpec& s) { s.w1_scale = {.block = "tensor", .shape = {3}}; }, "for each expert"));
}

TEST(MoeCompiles, ForFewTokensAndForMany) {
  MoeCase blocks(kQwen, "vllm_group"), rows({8, 4096, 1792, 2}, "fbgemm_row");
  MoeCase many({64, 1024, 256, 32}, "vllm_group");
  rows.spec.w1_scale = rows.spec.w2_scale = {"row"};
  for (const auto& [layer, tokens] : {std::pair{&blocks, 8}, {&blocks, 4096}, {&rows, 16}, {&many, 8}}) {
    layer->spec.dims = {{"T", {.min = tokens, .max = tokens}}};
    expect_compiles_cleanly(Spec(layer->spec).canonical(), Target::sm_90a);
  }
  expect_compiles_cleanly(Spec(blocks.spec).canonical(), Target::sm_89);
  EXPECT_LE(all_ranges(blocks.spec, Target::sm_90a).size(), kMostBinaries);
}

}  // namespace
}  // namespace jit::test
