#include <nlohmann/json.hpp>

#include "compiler/plan/planner.hpp"
#include "tests/support/compiles.hpp"
#include "tests/support/errors.hpp"

namespace jit::test {
namespace {

using nlohmann::json;

std::string patched(const char* base, const std::vector<const char*>& patches) {
  json spec = json::parse(base);
  for (const char* patch : patches) spec.merge_patch(json::parse(patch));
  return spec.dump();
}

std::string gemm_with(const std::vector<const char*>& patches) {
  return patched(R"({"op": "gemm", "a": {"dtype": "bf16", "shape": ["M", 4096]},
                     "b": {"dtype": "bf16", "shape": [6144, 4096]}, "out": {"dtype": "bf16"}})",
                 patches);
}

std::string moe_with(const std::vector<const char*>& patches) {
  return patched(R"({"op": "moe", "x": {"dtype": "f16", "shape": ["T", 2048]}, "recipe": "none",
                     "w1_packing": {"format": "nvfp4", "version": 1, "shape": [128, 1536, 2048]},
                     "w2": {"dtype": "f16", "shape": [128, 2048, 768]},
                     "ids": {"dtype": "i32", "shape": ["T", 8]}})",
                 patches);
}

constexpr const char* kMxfp8 = R"({"b": {"dtype": "e4m3"}, "b_scale": {"block": [1, 32], "dtype": "u8"}})";
constexpr const char* kFp8Tokens = R"({"a": {"dtype": "e4m3"}, "a_scale": {"block": [1, 32]}})";

using Refusals = std::vector<std::pair<const char*, const char*>>;

TEST(WideTokens, RefusalsNameTheCause) {
  for (const auto& [patch, message] : Refusals{
           {R"({"a_scale": {"block": "row"}})", "a is bf16, which takes no scale"},
           {R"({"b": {"dtype": "f16"}, "b_scale": null})", "tokens of the same dtype"},
           {R"({"k_ends": {"dtype": "i32", "shape": [2]}})", "needs a in FP8"},
           {R"({"b_scale": {"dtype": "bf16"}})", "b_scale.dtype"},
           {R"({"b_scale": {"block": [1, 64]}})", "for blocks of 32 columns"},
           {R"({"b_scale": {"layout": "gemm"}})", "in the plain layout"},
           {R"({"b_scale": {"strides": [130, 1]}})", "begin at multiples of 4"},
           {R"({"b_scale": {"strides": [4, 24576]}})", "are contiguous"},
           {R"({"b_scale": {"align": 2}})", "aligned to 4 bytes"},
           {R"({"a": {"dtype": "e4m3"}, "a_scale": {"block": [1, 32], "dtype": "u8"}})", "a_scale.dtype"}}) {
    EXPECT_TRUE(refuses([&] { Spec::parse(gemm_with({kMxfp8, patch})); }, message));
  }
  for (const auto& [patch, message] :
       Refusals{{R"({"recipe": {"preset": "none", "pow2": true}})", "has no settings"},
                {R"({"recipe": "vllm_group"})", R"(need 16-bit tokens: use the recipe "none")"},
                {R"({"x_scale": {}})", "needs the rule static"},
                {R"({"w2_scale": {"block": "tensor", "shape": [128]}})", "takes no scale"}}) {
    EXPECT_TRUE(refuses([&] { Spec::parse(moe_with({patch})); }, message));
  }
}

TEST(WideTokens, WhatWgmmaCannotRunIsRefused) {
  const auto plan = [](const char* patch, Target target) {
    return [=] { plan_for(Spec::parse(gemm_with({patch})), target, {1, 8}); };
  };
  EXPECT_TRUE(refuses(plan("{}", Target::sm_89), "16-bit tokens need the wgmma kernel"));
  EXPECT_TRUE(
      refuses(plan(R"({"a": {"strides": [4100, 1]}})", Target::sm_90a), "no multiple of 8; pad it to 4104"));
}

TEST(WideTokens, TheCanonicalFormIsTheSameSpec) {
  for (const std::string& text : {gemm_with({}), gemm_with({kMxfp8}), moe_with({})}) {
    const Spec spec = Spec::parse(text);
    EXPECT_EQ(Spec::parse(spec.canonical()).canonical(), spec.canonical());
  }
  EXPECT_EQ(Spec::parse(gemm_with({R"({"fast_accum": true})"})).hash(), Spec::parse(gemm_with({})).hash());
  EXPECT_EQ(Spec::parse(moe_with({R"({"recipe": {"preset": "none", "inf_to_nan": false}})"})).hash(),
            Spec::parse(moe_with({})).hash());
}

TEST(WideTokens, AnOutputLayerCompilesCleanlyForAnyRows) {
  expect_compiles_cleanly(gemm_with({R"({"a": {"shape": ["M", 4096]}, "b": {"shape": [151936, 4096]}})"}),
                          Target::sm_90a);
}

// A narrow tile and a wide one of each main loop.
TEST(WideTokens, EachFormatCompilesCleanly) {
  for (const char* rows : {R"({"a": {"shape": [8, 4096]}})", R"({"a": {"shape": [4096, 4096]}})"}) {
    for (const char* weights :
         {"{}", kMxfp8, R"({"b": {"dtype": "e5m2"}, "b_scale": {"block": [32, 32]}})",
          R"({"b": null, "b_packing": {"format": "nvfp4", "version": 1, "shape": [6144, 4096]}})",
          R"({"b": null, "b_packing": {"format": "int4", "version": 1, "shape": [6144, 4096], "group": 128,
                                          "scale_dtype": "f16", "zeros": true}})"}) {
      expect_compiles_cleanly(gemm_with({rows, weights}), Target::sm_90a);
    }
    for (const Target target : {Target::sm_90a, Target::sm_89, Target::sm_120})
      expect_compiles_cleanly(gemm_with({rows, kMxfp8, kFp8Tokens}), target);
  }
  expect_compiles_cleanly(moe_with({R"({"x": {"shape": [300, 2048]}, "ids": {"shape": [300, 8]}})"}),
                          Target::sm_90a);
  expect_compiles_cleanly(R"({"op": "pack4", "format": "nvfp4", "codes": {"shape": [20, 72]},
                              "scales": {"shape": [20, 9]}, "tensor_scale": {}})",
                          Target::sm_90a);
}

}  // namespace
}  // namespace jit::test
