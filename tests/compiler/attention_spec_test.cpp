#include <fmt/format.h>
#include <gmock/gmock.h>
#include <jit/ops.hpp>
#include <nlohmann/json.hpp>

#include "compiler/emit/emit.hpp"
#include "compiler/plan/planner.hpp"
#include "tests/kernels/attention/case.hpp"
#include "tests/support/compiles.hpp"
#include "tests/support/errors.hpp"

namespace jit::test {
namespace {

using nlohmann::json;
using enum DType;

// `changes` is the members of a JSON merge patch: null removes a key.
Spec changed(const std::string& changes = "") {
  json spec = json::parse(R"({"op": "attention", "q": {"dtype": "bf16", "shape": ["T", 8, 64]},
      "k_cache": {"dtype": "e4m3", "shape": ["blocks", 16, 2, 64]}, "v_cache": {"shape": ["blocks", 16, 2, 64]},
      "block_table": {"shape": ["sequences", "columns"]}, "q_starts": {}})");
  spec.merge_patch(json::parse('{' + changes + '}'));
  return Spec::parse(spec.dump());
}

TEST(AttentionSpec, RefusesByName) {
  const std::pair<const char*, const char*> cases[] = {
      {R"("q": {"dtype": "f32"})", "$.q.dtype"},
      {R"("q": {"shape": ["T", 512]})", "$.q.shape"},
      {R"("q": {"shape": ["T", "H", 64]})", "the number of heads must be a number"},
      {R"("q": {"shape": ["T", 7, 64]})", "a multiple of k_cache's 2"},
      {R"("q": {"shape": ["T", 8, 128]})", "the heads of k_cache have 64 channels"},
      {R"("v_cache": {"dtype": "bf16"})", "$.v_cache.dtype"},
      {R"("v_cache": {"shape": ["blocks", 32, 2, 64]})", "v_cache must have the blocks"},
      {R"("v_cache": null)", R"($.v_cache is missing: give this, or "v_channels")"},
      {R"("v_channels": 32)", "the values come from k_cache"},
      {R"("v_channels": 65, "v_cache": null)", "$.v_channels is 65: expected a whole number from 1 to 64"},
      {R"("block_table": null)", "$.block_table is missing"},
      {R"("block_table": {"dtype": "f32"})", "$.block_table.dtype"},
      {R"("seq_lens": {"shape": [3]})", "$.seq_lens.shape"},
      {R"("q_starts": {"shape": ["sequences"]})", "makes it [(sequences + 1)]"},
      {R"("q_starts": null, "q": {"shape": [5, 8, 64]}, "block_table": {"shape": [4, 9]})",
       "one row for each of block_table's 4"},
      {R"("softmax_scale": 0)", "$.softmax_scale is 0: expected a number above 0"},
      {R"("causal": 1)", "$.causal"},
      {R"("window": 0)", "$.window is 0"},
      {R"("sinks": {"dtype": "bf16"})", "$.sinks.dtype"},
      {R"("score": "y + 1")", R"("y" is not known)"},
      {R"("mask": "s > 0")", R"(only "score" can use s)"},
      {R"("inputs": {"t": {"dtype": "f32", "shape": []}})", "does not use this input"},
      {R"("score": "q_pos", "inputs": {"q_pos": {"dtype": "f32", "shape": []}})", "give the input another"},
      {R"("mask": "t", "inputs": {"t": {"dtype": "f32", "shape": [2]}})",
       "does not broadcast to q's rows and heads, [T, 8]"},
      {R"("lse": {})", R"(this needs "return_lse": true)"},
      {R"("out": {"dtype": "f16"})", "$.out.dtype"},
      {R"("out_scale": {})", R"(this needs a "recipe")"},
      {R"("recipe": "te_1x128", "out": {"shape": ["T", 8, 64]})", "makes it [T, 512]"},
  };
  for (const auto& one : cases) EXPECT_TRUE(refuses([&] { changed(one.first); }, one.second)) << one.first;
}

TEST(AttentionSpec, DefaultsLeaveTheHashAloneAndEveryKeyChangesIt) {
  EXPECT_EQ(
      changed(R"j("softmax_scale": 0.125, "causal": true, "score": "(s)", "return_lse": false)j").hash(),
      changed().hash());
  std::set<std::string> hashes;
  for (const char* key :
       {"", R"("q_starts": null)", R"("softmax_scale": 0.1)", R"("causal": false)", R"("window": 5)",
        R"("window": 6)", R"("sinks": {})", R"("score": "kv_pos")", R"("mask": "kv_pos")",
        R"("return_lse": true)", R"("batch_invariant": true)", R"("recipe": "te_1x128")",
        R"("v_cache": null, "v_channels": 64)", R"("v_cache": null, "v_channels": 32)"}) {
    const Spec spec = changed(key);
    EXPECT_TRUE(hashes.insert(spec.hash()).second) << key;
    EXPECT_EQ(Spec::parse(spec.canonical()).hash(), spec.hash()) << key;
  }
}

TEST(AttentionSpec, TheTypedSpecIsTheJson) {
  const KvCacheSpec cache{.dtype = e4m3, .shape = {"blocks", 16, 2, 64}};
  const Spec typed = AttentionSpec{.q = {bf16, {"T", 8, 64}},
                                   .k_cache = cache,
                                   .v_cache = cache,
                                   .block_table = {.shape = {"sequences", "columns"}},
                                   .q_starts = TensorSpec(),
                                   .causal = false,
                                   .window = 128,
                                   .score = "s * t",
                                   .inputs = {{"t", {f32, {8}}}}};
  EXPECT_EQ(typed.canonical(), changed(R"("causal": false, "window": 128, "score": "s * t",
                                          "inputs": {"t": {"dtype": "f32", "shape": [8]}})")
                                   .canonical());
}

TEST(AttentionSpec, DivisionIsExactInAMaskAndBesideFloor) {
  const auto exact = [](const std::string& key) {
    const Spec spec = changed(key);
    const Plan plan = plan_for(spec, Target::cpu, variants_of(spec, Target::cpu)[0]);
    return emit(spec, plan, Target::cpu).text.find("divide_exactly") != std::string::npos;
  };
  EXPECT_TRUE(exact(R"("mask": "kv_pos / 41 >= 1")"));
  EXPECT_TRUE(exact(R"j("score": "s - floor(kv_pos / 41)")j"));
  EXPECT_FALSE(exact(R"j("score": "50 * tanh(s / 50)")j"));
}

TEST(AttentionSpec, A8ASlowerKernelSaysSo) {
  for (const AttentionCase& c : {AttentionCase{.channels = 80}, {.page = 1}, {.scattered = true}}) {
    const Spec spec = Spec::parse(c.spec());
    for (const RowRange rows : variants_of(spec, Target::sm_90a))
      EXPECT_THAT(plan_for(spec, Target::sm_90a, rows).slow_because, testing::Not(testing::IsEmpty()))
          << c.spec();
  }
}

const AttentionCase kFastCases[] = {
    {.group = 8, .channels = 64, .sinks = true},
    {.group = 2, .channels = 256, .cache_dtype = bf16},
    {.group = 1, .channels = 192, .v_channels = 128, .page = 48, .scale_per = "token_head"},
    {.page = 32, .shuffle = true, .batch_invariant = true},
    {.kv_heads = 1, .group = 128, .channels = 576, .v_channels = 512, .latent = true}};

TEST(AttentionSpec, TheUsualHeadsAreFastWithAtMostSixKernels) {
  for (const AttentionCase& c : kFastCases) {
    const Spec spec = Spec::parse(c.spec());
    size_t kernels = 0;
    for (const RowRange rows : variants_of(spec, Target::sm_90a)) {
      const Plan plan = plan_for(spec, Target::sm_90a, rows);
      EXPECT_THAT(plan.slow_because, testing::IsEmpty()) << c.spec();
      kernels += plan.launches.size();
    }
    EXPECT_LE(kernels, 6) << c.spec();
  }
}

TEST(AttentionSpec, EachFastHeadCompilesWithoutSpills) {
  for (const AttentionCase& c : kFastCases) expect_compiles_cleanly(c.spec(), Target::sm_90a);
}

TEST(AttentionSpec, TheWorkspaceHasABoundUnlessItIsBatchInvariant) {
  const Spec spec = Spec::parse(AttentionCase().spec());
  EXPECT_THAT(spec.parsed().op->workspace(Target::sm_90a).most_bytes(spec.parsed().dims),
              testing::Optional(testing::Lt(64 << 20)));
}

class AttentionCompiles : public testing::TestWithParam<Target> {};

TEST_P(AttentionCompiles, Cleanly) {
  for (const AttentionCase& c :
       {AttentionCase{},
        {.cache_dtype = bf16, .window = 90, .sinks = true, .lse = true, .score = kAlibi, .mask = kChunks},
        {.has_starts = false, .kv_heads = 1, .group = 16, .channels = 576, .v_channels = 512, .latent = true},
        {.channels = 48, .v_channels = 23, .shuffle = true, .scattered = true, .scale_per = "token_head"}})
    expect_compiles_cleanly(c.spec(), GetParam());
}

INSTANTIATE_TEST_SUITE_P(For, AttentionCompiles, testing::ValuesIn(kGpuTargets),
                         [](const auto& info) { return std::string(name_of(info.param)); });

}  // namespace
}  // namespace jit::test
