#include <algorithm>
#include <map>

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <jit/error.hpp>
#include <jit/ops.hpp>

#include "compiler/emit/members.hpp"
#include "compiler/plan/planner.hpp"
#include "tests/kernels/kv/case.hpp"
#include "tests/support/compiles.hpp"

namespace jit::test {
namespace {

using testing::HasSubstr;
using Keys = std::map<std::string, std::string>;

// An empty value removes a key.
std::string json_of(const Keys& keys, Keys changes) {
  changes.insert(keys.begin(), keys.end());
  std::string json;
  for (const auto& [key, value] : changes) {
    if (!value.empty()) json += fmt::format(R"({}"{}": {})", json.empty() ? "{" : ", ", key, value);
  }
  return json + '}';
}

std::string tensor(std::string_view dtype, std::string_view shape, std::string_view more = "") {
  return fmt::format(R"({{"dtype": "{}", "shape": [{}]{}{}}})", dtype, shape, more.empty() ? "" : ", ", more);
}

std::string cache(std::string_view more = "") { return tensor("e4m3", R"("blocks", 16, 2, 64)", more); }

std::string write(const Keys& changes = {}) {
  const std::string heads = tensor("bf16", R"("M", 2, 64)");
  return json_of({{"op", R"("kv_write")"},
                  {"q", heads},
                  {"k", heads},
                  {"v", heads},
                  {"norm", "{}"},
                  {"rope", "{}"},
                  {"cos_sin", tensor("bf16", R"("P", 64)")},
                  {"k_cache", cache()},
                  {"v_cache", cache()}},
                 changes);
}

std::string gather(const Keys& changes = {}) {
  return json_of({{"op", R"("kv_gather")"},
                  {"k", tensor("bf16", R"("M", 2, 64)")},
                  {"k_cache", cache()},
                  {"v_cache", cache()}},
                 changes);
}

std::string refusal(const std::string& json) {
  try {
    Spec::parse(json);
    return "accepted";
  } catch (const InputError& error) {
    return error.what();
  }
}

TEST(KvSpec, RefusesByName) {
  const std::string table = tensor("i32", R"("S", 8)");
  const auto shuffled = [](std::string_view k, std::string_view v, std::string_view more = "") {
    return write(
        {{"shuffle", "true"}, {"k_cache", tensor("e4m3", k, more)}, {"v_cache", tensor("e4m3", v, more)}});
  };
  const struct {
    std::string spec, place, cause;
  } cases[] = {
      {write({{"cos_sin", tensor("bf16", "9, 31")}}), "$.cos_sin.shape", "an even number"},
      {write({{"cos_sin", tensor("bf16", "9, 66")}}), "$.cos_sin.shape", "the head size, 64"},
      {write({{"cos_sin", ""}}), "$.cos_sin", "required"},
      {write({{"rope", ""}}), "$.cos_sin", "needs rope"},
      {write({{"rope", R"({"channels": [0, 32]})"}}), "$.rope.channels", "rotates 64 channels"},
      {write({{"rope", R"({"sections": [8, 8, 8]})"}}), "$.rope.sections", "add up to 32"},
      {write({{"rope", R"({"interleaved": true})"}}), "$.rope.interleaved", "needs sections"},
      {write({{"norm", R"({"channels": [8, 65]})"}}), "$.norm.channels[1]", "9 to 64"},
      {write({{"norm", R"({"k_only": true})"}, {"q_weight", "{}"}}), "$.q_weight", "k_only"},
      {write({{"q", tensor("bf16", R"("M", 2, 32)")}}), "$.q.shape", "64 channels"},
      {write({{"q", tensor("bf16", R"("M", "H", 64)")}}), "$.q.shape", "heads must be a number"},
      {write({{"q", ""}, {"in_place", "true"}}), "$.in_place", "needs q"},
      {write({{"in_place", "true"}, {"q_out", "{}"}}), "$.q_out", "in_place"},
      {write({{"k_cache", tensor("bf16", "9, 2, 64")},
              {"v_cache", tensor("bf16", "9, 2, 64")},
              {"scale_rule", R"("divisor")"}}),
       "$.scale_rule", "only an FP8 cache"},
      {write({{"k_out", "{}"}}), "$.k_out", "return_kv"},
      {write({{"k_cache", cache(R"("layout": "hnd")")}, {"v_cache", ""}}), "$.v_cache", "v needs it"},
      {write({{"v", ""}}), "$.v_cache", "needs v"},
      {write({{"v", tensor("bf16", R"("N", 2, 64)")}}), "$.v.shape", "tokens of k"},
      {write({{"k", tensor("bf16", R"("M", 4, 64)")}}), "$.k.shape", "k_cache holds 2 heads of 64"},
      {write({{"v_cache", tensor("e4m3", R"("blocks", 8, 2, 64)")}}), "$.v_cache.shape", "block size"},
      {write({{"k_cache", tensor("e4m3", R"(4, "B", 2, 64)")}}), "$.k_cache.shape",
       "block size must be a number"},
      {write({{"k_cache", cache(R"("strides": [2048, 64, 64, 1])")}}), "$.k_cache.strides", "overlap"},
      {write({{"k_cache", cache(R"("strides": [1024, 128, 64, 1])")}}), "$.k_cache.strides", "overlap"},
      {write({{"k_cache", cache(R"("layout": "hnd", "strides": [2048, 128, 64, 1])")}}), "$.k_cache.strides",
       "the layout makes them"},
      {write({{"k_cache", tensor("e4m3", "9, 2, 64", R"("layout": "hnd")")}}), "$.k_cache.layout", "paged"},
      {write({{"k_cache", tensor("bf16", "9, 2, 64")}, {"k_scale", "{}"}}), "$.k_scale", "only an FP8 cache"},
      {write({{"k_cache", tensor("e4m3", "3, 2, 4, 16, 16")}}), "$.k_cache.shape", "shuffle"},
      {write({{"shuffle", "true"}}), "$.k_cache.shape", "x = 16 for e4m3"},
      {shuffled("3, 2, 4, 24, 16", "3, 2, 1, 64, 16"), "$.v_cache.shape", "a block size that 16 divides"},
      {shuffled("3, 2, 4, 16, 16", "3, 2, 1, 64, 16", R"("layout": "packed")"), "$.k_cache.layout",
       "kv_first or blocks_first"},
      {gather({{"k", tensor("bf16", R"("M", 2, 32)")}}), "$.k.shape", "k_cache holds"},
      {gather({{"seq_lens", "{}"}}), "$.seq_lens", "needs block_table"},
      {gather({{"slots", "{}"}, {"block_table", table}}), "$.slots", "either"},
      {gather({{"k", tensor("bf16", "3, 9, 2, 64")}}), "$.k.shape", "with slots"},
      {gather({{"k", tensor("bf16", "3, 9, 2, 64")}, {"block_table", table}}), "$.k.shape",
       "sequences of block_table"},
  };
  for (const auto& [spec, place, cause] : cases)
    EXPECT_THAT(refusal(spec), testing::AllOf(testing::StartsWith(place + " is"), HasSubstr(cause))) << spec;
}

TEST(KvSpec, SpellingsOfOneMeaningShareAHash) {
  const auto hash = [](const Keys& changes) { return Spec::parse(write(changes)).hash(); };
  EXPECT_EQ(hash({}), hash({{"norm", R"({"eps": 1e-6, "weight": "plain", "channels": [0, 64]})"},
                            {"rope", R"({"style": "neox", "channels": [0, 64], "interleaved": false})"},
                            {"k_cache", cache(R"("layout": "kv_first")")},
                            {"k_scale", R"({"per": "tensor"})"},
                            {"slots", R"({"dtype": "i64"})"},
                            {"scale_rule", R"("reciprocal")"},
                            {"padding_slot", "-1"}}));
  EXPECT_EQ(hash({{"k_cache", cache(R"("layout": "packed")")}}),
            hash({{"k_cache", cache(R"("strides": [4096, 128, 2048, 1])")}}));
}

TEST(KvSpec, TheCanonicalFormKeepsAllThatShapesTheKernel) {
  std::vector<KvCase> cases = kv_transform_cases();
  std::ranges::copy(kv_cache_cases(), std::back_inserter(cases));
  cases.push_back({.sections = {12, 10, 10}, .interleaved = true});
  const auto members = [](const Spec& spec) {
    return declarations(plan_for(spec, Target::sm_90a, {}).launches[0].members, true);
  };
  for (const KvCase& c : cases) {
    const Spec spec = Spec::parse(c.write_spec());
    EXPECT_EQ(members(Spec::parse(spec.canonical())), members(spec)) << spec.canonical();
  }
}

TEST(KvSpec, TypedSpecsEqualTheirJson) {
  const TensorSpec heads{DType::bf16, {"M", 2, 64}};
  const KvCacheSpec hnd{.dtype = DType::e4m3, .shape = {"blocks", 16, 2, 64}, .layout = "hnd"};
  const Keys caches = {{"k_cache", cache(R"("layout": "hnd")")},
                       {"v_cache", cache(R"("layout": "hnd")")},
                       {"k_scale", R"({"per": "head"})"}};
  const Spec typed_write = KvWriteSpec{.q = heads,
                                       .k = heads,
                                       .v = heads,
                                       .norm = NormSpec{},
                                       .rope = RopeSpec{},
                                       .cos_sin = TensorSpec{DType::bf16, {"P", 64}},
                                       .k_cache = hnd,
                                       .v_cache = hnd,
                                       .k_scale = KvScaleSpec{"head"}};
  const Spec typed_gather =
      KvGatherSpec{.k_cache = hnd, .v_cache = hnd, .k_scale = KvScaleSpec{"head"}, .k = heads};
  EXPECT_EQ(typed_write.hash(), Spec::parse(write(caches)).hash());
  EXPECT_EQ(typed_gather.hash(), Spec::parse(gather(caches)).hash());
}

TEST(KvSpec, ThePlanSaysWhatIsSlow) {
  const auto reasons = [](const Keys& changes) {
    return plan_for(Spec::parse(write(changes)), Target::sm_90a, {}).slow_because;
  };
  EXPECT_THAT(reasons({}), testing::IsEmpty());
  EXPECT_THAT(reasons({{"v_cache", cache(R"("align": 2)")}}),
              testing::ElementsAre(HasSubstr("v_cache is accessed 2 bytes")));
  EXPECT_THAT(reasons({{"cos_sin", tensor("bf16", "9, 20")}}),
              testing::Contains(HasSubstr("k moves 2 channels")));
}

// A part with code of its own costs compile time.
TEST(KvSpec, PartsThatAreLoadedAlikeShareTheCodeOfK) {
  const auto sharing = [](const Keys& changes) {
    const Plan plan = plan_for(Spec::parse(write(changes)), Target::sm_90a, {});
    return std::ranges::count_if(plan.launches[0].members, [](const Member& member) {
      return declarations({&member, 1}, true).find("kFollowsKeys = true;") != std::string::npos;
    });
  };
  EXPECT_EQ(sharing({}), 3);
  EXPECT_EQ(sharing({{"shuffle", "true"},
                     {"k_cache", tensor("e4m3", "3, 2, 4, 16, 16")},
                     {"v_cache", tensor("e4m3", "3, 2, 1, 64, 16")}}),
            3);
  EXPECT_EQ(sharing({{"q", tensor("bf16", R"("M", 7, 64)", R"("strides": [1024, 128, 1])")}}), 3);
  EXPECT_EQ(sharing({{"q", tensor("f16", R"("M", 2, 64)")}}), 2);
  EXPECT_EQ(sharing({{"q_weight", R"({"dtype": "f32"})"}}), 2);
  EXPECT_EQ(sharing({{"rope", R"({"k_only": true})"}}), 2);
  EXPECT_EQ(sharing({{"v", tensor("bf16", R"("M", 2, 64)", R"("align": 4)")}}), 2);
}

TEST(KvCompiles, EveryTemplateForEveryGpu) {
  for (const Target target : kGpuTargets) {
    expect_compiles_cleanly(
        KvCase{.channels = 128, .sections = {24, 20, 20}, .shuffle = true, .scale_per = "token_head"}
            .write_spec(),
        target);
    expect_compiles_cleanly(gather({{"block_table", tensor("i32", R"("S", 8)")}}), target);
  }
}

TEST(KvCompiles, EveryPathForHopper) {
  for (const auto& cases : {kv_transform_cases(), kv_cache_cases()}) {
    for (const KvCase& c : cases) {
      std::string spec = c.write_spec();
      expect_compiles_cleanly(spec.insert(1, R"("dims": {"M": [257, 257]}, )"), Target::sm_90a);
    }
  }
  for (const KvCase& c : kv_cache_cases()) {
    expect_compiles_cleanly(
        fmt::format(R"({{"op": "kv_gather", "k": {}, {}}})",
                    tensor("f16", fmt::format(R"("M", {}, {})", c.heads, c.channels)), c.cache_keys()),
        Target::sm_90a);
  }
}

}  // namespace
}  // namespace jit::test
