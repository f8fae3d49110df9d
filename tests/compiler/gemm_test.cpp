#include <set>

#include "compiler/plan/planner.hpp"
#include "tests/kernels/gemm/fixture.hpp"
#include "tests/support/compiles.hpp"
#include "tests/support/errors.hpp"

namespace jit::test {
namespace {

using enum DType;

// Rowwise, [M, 256] by [64, 256], but for `changes`.
Spec parse(std::map<std::string, std::string> changes) {
  changes.insert({{"a", R"({"dtype": "e4m3", "shape": ["M", 256]})"},
                  {"b", R"({"dtype": "e4m3", "shape": [64, 256]})"},
                  {"a_scale", R"({"block": "row"})"},
                  {"b_scale", R"({"block": "row"})"},
                  {"out", R"({"dtype": "bf16"})"}});
  std::string json = R"({"op": "gemm")";
  for (const auto& [key, value] : changes) json.append(", \"").append(key).append("\": ").append(value);
  return Spec::parse(json + '}');
}

std::string slow_because(const Spec& spec, Target target = Target::sm_90a) {
  std::string text;
  for (const std::string& cause : plan_for(spec, target, variants_of(spec, target).at(0)).slow_because)
    text += cause;
  return text;
}

TEST(GemmReader, RefusalsNameTheKeyAndTheCause) {
  constexpr std::array<const char*, 3> kCases[] = {
      {"b", R"({"dtype": "e4m3", "shape": [64, 128]})", "its K is 128 while that of a is 256"},
      {"b", R"({"dtype": "e4m3", "shape": [2, 64, 256]})", "unless group_sizes is given"},
      {"b", R"({"dtype": "e4m3", "shape": [1073741825, 256]})", "at most 1073741824"},
      {"a", R"({"dtype": "f32", "shape": ["M", 256]})", "e5m2"},
      {"a_scale", "{}", "say what shares a scale"},
      {"a_scale", R"({"block": [1, 48]})", "a multiple of 32"},
      {"b_scale", R"({"block": [128, 128], "shape": [64, 2]})", "makes it [1, 2]"},
      {"bias", R"({"dtype": "f32", "shape": [65]})", "makes it [64]"},
      {"out", R"({"dtype": "e4m3"})", "bf16"},
      {"out", R"({"dtype": "bf16", "strides": [32, 1]})", "overlap"},
      {"group_sizes", R"({"dtype": "i32"})", "b as [G, N, K]"},
      {"row_counts", R"({"dtype": "i32"})", "needs batches"},
      {"fast_acum", "true", R"(did you mean "fast_accum")"}};
  for (const auto& test : kCases) {
    const auto read = [&] { parse({{test[0], test[1]}}); };
    EXPECT_TRUE(refuses(read, std::string("$.") + test[0]));
    EXPECT_TRUE(refuses(read, test[2]));
  }
}

TEST(GemmReader, BatchesMustAgree) {
  EXPECT_TRUE(refuses([] { return Spec(gemm_of({2, 8, 16}, {3, 8, 16})); }, "b has 3 batches and a has 2"));
  GemmSpec spec = gemm_of({2, 8, 16}, {2, 8, 16});
  spec.bias = {f32, {9}};
  EXPECT_TRUE(refuses([&] { return Spec(spec); }, "N is 8"));
}

TEST(GemmReader, SpecsThatMeanTheSameHaveOneCanonicalForm) {
  EXPECT_EQ(parse({{"a_scale", R"({"block": "ROW", "layout": "gemm", "dtype": "f32", "shape": ["M"]})"},
                   {"out", R"({"dtype": "bfloat16", "shape": ["M", 64], "strides": [64, 1]})"},
                   {"accumulate", "false"}})
                .canonical(),
            parse({}).canonical());
  // Block scales leave nothing for fast_accum to change.
  EXPECT_EQ(parse({{"a_scale", R"({"block": [1, 128]})"}, {"fast_accum", "true"}}).canonical(),
            parse({{"a_scale", R"({"block": [1, 128]})"}}).canonical());
}

TEST(GemmReader, EachSwitchChangesTheHash) {
  std::set<std::string> hashes = {parse({}).hash()};
  for (const char* key : {"accumulate", "fast_accum", "batch_invariant", "constant_weights"})
    EXPECT_TRUE(hashes.insert(parse({{key, "true"}}).hash()).second) << key;
}

TEST(GemmReader, TheTypedSpecIsTheJson) {
  GemmSpec typed = gemm_of({"M", 256}, {4, 64, 256}, per_row(), per_tensor());
  typed.bias = {f16, {64}};
  typed.accumulate = typed.fast_accum = typed.batch_invariant = typed.constant_weights = true;
  typed.dims["M"].max = 99;
  const Spec json = parse({{"b", R"({"dtype": "e4m3", "shape": [4, 64, 256]})"},
                           {"b_scale", R"({"block": "tensor"})"},
                           {"group_sizes", R"({"dtype": "i32"})"},
                           {"bias", R"({"dtype": "f16", "shape": [64]})"},
                           {"accumulate", "true"},
                           {"fast_accum", "true"},
                           {"batch_invariant", "true"},
                           {"constant_weights", "true"},
                           {"dims", R"({"M": [0, 99]})"}});
  EXPECT_EQ(Spec(typed).canonical(), json.canonical());
  EXPECT_EQ(Spec::parse(json.canonical()).canonical(), json.canonical());
}

TEST(GemmPlanner, SaysWhatBringsASpecBackToTheFastPath) {
  const auto with_b = [](std::vector<Size> strides, int align = 16) {
    GemmSpec spec = gemm_of({8, 256}, {64, 256});
    spec.b.strides = std::move(strides);
    spec.b.align = align;
    return spec;
  };
  EXPECT_EQ(slow_because(with_b({272, 1})), "");
  EXPECT_TRUE(
      holds(slow_because(with_b({260, 1})), "b: its row stride 260 is no multiple of 16; pad it to 272"));
  EXPECT_TRUE(holds(slow_because(with_b({1, 64})), R"("transpose": true)"));
  EXPECT_TRUE(holds(slow_because(with_b({256, 1}, 8)), "aligned to 8 bytes"));
  EXPECT_TRUE(holds(slow_because(with_b({256, 1}), Target::sm_100), "sm_90a"));

  GemmSpec named = with_b({"pitch", 1});
  EXPECT_TRUE(holds(slow_because(named), R"("multiple_of": 16)"));
  named.dims["pitch"].multiple_of = 16;
  EXPECT_EQ(slow_because(named), "");

  GemmSpec token_major = gemm_of({16, "M", 128}, {16, 512, 128});
  token_major.a.strides = {128, 2048, 1};
  EXPECT_EQ(slow_because(token_major), "");
}

void expect_distinct_candidates(const Spec& spec) {
  const std::vector<RowRange> ranges = variants_of(spec, Target::sm_90a);
  for (const RowRange rows : {ranges.front(), ranges[ranges.size() / 2], ranges.back()}) {
    std::set<std::string> names;
    for (const Candidate& candidate : ranked_candidates(spec, Target::sm_90a, rows)) {
      ASSERT_TRUE(names.insert(candidate.name).second) << candidate.name;
      ASSERT_TRUE(candidate.cost >= 0 && candidate.cost < 1e30) << candidate.name << spec.canonical();
    }
    ASSERT_FALSE(names.empty()) << spec.canonical() << " from row " << rows.min;
  }
}

TEST(GemmPlanner, AwkwardSizesHaveCandidates) {
  for (const int n : {0, 1, 17, 13653, 1 << 30}) {
    for (const int k : {0, 16, 17, 65536}) {
      expect_distinct_candidates(gemm_of({"M", k}, {n, k}));
      expect_distinct_candidates(gemm_of({"M", k}, {3, n, k}, per_block(1), per_block(1), f32));
    }
  }
}

TEST(GemmPlanner, BatchInvarianceNeverSplitsK) {
  const auto splits = [](bool invariant) {
    GemmSpec spec = gemm_of({1, 8192}, {128, 8192});
    spec.batch_invariant = invariant;
    const Spec parsed = spec;
    return std::ranges::any_of(
        ranked_candidates(parsed, Target::sm_90a, {1, 1}),
        [](const Candidate& candidate) { return candidate.name.find("split") != std::string::npos; });
  };
  EXPECT_TRUE(splits(false));
  EXPECT_FALSE(splits(true));
}

void expect_clean(const Spec& spec, Target target = Target::sm_90a) {
  expect_compiles_cleanly(spec.canonical(), target);
}

TEST(GemmCompiles, EveryVariantOfAFastRowwiseLayer) {
  GemmSpec spec = gemm_of({"M", 8192}, {1280, 8192});
  spec.fast_accum = spec.constant_weights = true;
  spec.bias = {bf16};
  expect_clean(spec);
}

TEST(GemmCompiles, PromotionWithEachKindOfScale) {
  for (const int m : {4, 128, 4096}) {
    expect_clean(gemm_of({m, 7168}, {2112, 7168}));
    expect_clean(gemm_of({m, 7168}, {2112, 7168}, per_block(1, 128, "gemm"), per_block(128)));
    expect_clean(gemm_of({m, 7168}, {2112, 7168}, per_block(1), per_block(1)));
  }
}

TEST(GemmCompiles, GroupsAndAWeightGradient) {
  for (const int m : {16, 1024}) {
    expect_clean(gemm_of({8 * m, 2048}, {8, 7168, 2048}, per_block(1), per_block(128)));
    GemmSpec masked = gemm_of({8, m, 2048}, {8, 7168, 2048});
    masked.row_counts = {i64};
    expect_clean(masked);
  }
  GemmSpec gradient =
      gemm_of({4096, "K"}, {4096, "K"}, per_block(1, 128, "gemm"), per_block(1, 128, "gemm"), f32);
  gradient.accumulate = true;
  gradient.dims["K"].multiple_of = 16;
  expect_clean(gradient);
}

TEST(GemmCompiles, TheMmaKernelOnEachGpu) {
  for (const Target target : kGpuTargets) {
    expect_clean(gemm_of({8, 3420}, {576, 3420}), target);
    expect_clean(gemm_of({64, 401}, {3, 576, 401}), target);
    expect_clean(gemm_of({1024, 408}, {576, 408}, per_block(1), per_block(128)), target);
  }
}

}  // namespace
}  // namespace jit::test
