#include <set>

#include <nlohmann/json.hpp>

#include "compiler/plan/planner.hpp"
#include "tests/support/compiles.hpp"
#include "tests/support/errors.hpp"

namespace jit::test {
namespace {

using nlohmann::json;

std::string patched(const char* base, const char* patch) {
  json spec = json::parse(base);
  spec.merge_patch(json::parse(patch));
  return spec.dump();
}

std::string pack4_with(const char* patch) {
  return patched(R"({"op": "pack4", "format": "mxfp4", "codes": {"shape": [20, 96]},
                     "scales": {"shape": [20, 6]}})",
                 patch);
}

std::string gemm_with(const char* patch) {
  return patched(R"({"op": "gemm", "a": {"dtype": "e4m3", "shape": ["M", 2880]}, "a_scale": {"block": "row"},
                     "b_packing": {"format": "mxfp4", "version": 1, "shape": [5122, 2880]},
                     "out": {"dtype": "bf16"}})",
                 patch);
}

using Refusals = std::vector<std::pair<const char*, const char*>>;

TEST(Packing, Pack4RefusesByName) {
  for (const auto& [patch, message] : Refusals{
           {R"({"format": "nf4"})", "format is \"nf4\""},
           {R"({"format": null})", "format"},
           {R"({"version": 2})", "reads version 1"},
           {R"({"codes": {"dtype": "i32"}})", "codes.dtype"},
           {R"({"codes": {"shape": [20, "K"]}})", "must be a number"},
           {R"({"scales": {"dtype": "bf16"}})", R"(the format with such scales is "int4")"},
           {R"({"scales": {"shape": [21, 6]}})", "codes is [20, 96]"},
           {R"({"scales": {"shape": [1, 20, 6]}})", "codes is [20, 96]"},
           {R"({"scales": {"shape": [20, 3]}})", "a group of mxfp4 has 32 elements, and this makes it 64"},
           {R"({"scales": {"shape": [20, 5]}})", "5 groups do not divide K, which is 192"},
           {R"({"zeros": {}})", "mxfp4 has no zeros"},
           {R"({"packed": {"align": 4}})", "aligned to 16"},
           {R"({"format": "int4", "scales": {"dtype": "u8"}})", "scales.dtype"},
           {R"({"format": "int4", "scales": {"dtype": "f32", "shape": [20, 4]}})", "a multiple of 32"},
           {R"({"format": "int4", "scales": {"dtype": "f32"}, "zeros": {"shape": [20, 1]}})", "[20, 6]"}}) {
    EXPECT_TRUE(refuses([&] { Spec::parse(pack4_with(patch)); }, message));
  }
}

TEST(Packing, AGemmRefusesByName) {
  for (const auto& [patch, message] :
       Refusals{{R"({"b_packing": {"version": 2, "format": "nf4"}})", "reads version 1"},
                {R"({"b_packing": {"version": null}})", "say which version"},
                {R"({"b_packing": {"shape": [5122, 2848]}})", "its K is 2848 while that of a is 2880"},
                {R"({"b_packing": {"shape": [5122, 2870]}})", "does not divide K"},
                {R"({"b_packing": {"shape": ["N", 2880]}})", "b_packing.shape[0]"},
                {R"({"b_packing": {"group": 64}})", "a group of mxfp4 has 32"},
                {R"({"b_packing": {"zeros": true}})", "mxfp4 has no zeros"},
                {R"({"b_packing": {"format": "int4", "scale_dtype": "f16"}})", "b_packing.group"},
                {R"({"b_packing": {"format": "int4", "group": 64}})", "b_packing.scale_dtype"},
                {R"({"b": {"shape": [5122, 1440]}})", "[23, 641, 544]"},
                {R"({"b": {"dtype": "e4m3"}})", "b.dtype"},
                {R"({"b": {"dtype": "u8"}, "b_packing": null})", R"(come from pack4, with "b_packing")"},
                {R"({"b": {"strides": [400000, 544, 1]}})", "packed weights are dense"},
                {R"({"b_scale": {"block": [1, 32]}})", "block"},
                {R"({"k_ends": {"dtype": "i32", "shape": [2]}})", "cannot go with \"k_ends\""}}) {
    EXPECT_TRUE(refuses([&] { Spec::parse(gemm_with(patch)); }, message));
  }
}

TEST(Packing, WhatWgmmaCannotRunIsRefused) {
  const auto plan = [](const char* patch, Target target) {
    return [=] { plan_for(Spec::parse(gemm_with(patch)), target, {1, 8}); };
  };
  EXPECT_TRUE(refuses(plan("{}", Target::sm_89), "wgmma exists on sm_90a alone"));
  EXPECT_TRUE(refuses(plan(R"({"a": {"align": 4}})", Target::sm_90a), "a: it is aligned to 4 bytes"));
}

TEST(Packing, TheCanonicalFormKeepsWhatBearsOnTheLayout) {
  std::set<std::string> hashes;
  const std::vector patches = {
      "{}", R"({"b_packing": {"format": "int4", "group": 32, "scale_dtype": "f16"}})",
      R"({"b_packing": {"format": "int4", "group": 32, "scale_dtype": "bf16"}})",
      R"({"b_packing": {"format": "int4", "group": 96, "scale_dtype": "bf16"}})",
      R"({"b_packing": {"format": "int4", "group": 96, "scale_dtype": "bf16", "zeros": true}})"};
  for (const char* patch : patches) {
    const Spec spec = Spec::parse(gemm_with(patch));
    EXPECT_EQ(Spec::parse(spec.canonical()).canonical(), spec.canonical());
    hashes.emplace(spec.hash());
  }
  EXPECT_EQ(hashes.size(), patches.size());
  EXPECT_EQ(Spec::parse(gemm_with(R"({"b_packing": {"group": 32, "scale_dtype": "u8"},
                                      "b": {"dtype": "u8", "shape": [23, 641, 544]}})"))
                .hash(),
            Spec::parse(gemm_with("{}")).hash());
}

TEST(Packing, FastAccumCountsWhereTheScalesFold) {
  const auto counts = [](const char* patch) {
    const std::string plain = gemm_with(patch);
    return Spec::parse(patched(plain.c_str(), R"({"fast_accum": true})")).hash() != Spec::parse(plain).hash();
  };
  EXPECT_TRUE(counts(R"({"a_scale": {"block": "row"}})"));
  EXPECT_TRUE(counts(R"({"a_scale": {"block": "tensor"}})"));
  EXPECT_FALSE(counts(R"({"a_scale": {"block": [1, 128]}})"));
  EXPECT_FALSE(counts(R"({"b_packing": {"format": "int4", "group": 96, "scale_dtype": "bf16"}})"));
}

// One warpgroup alone waits for its own widening.
TEST(Packing, FewTokensGetMoreWarpgroupsThanThereAreSms) {
  const Spec spec = Spec::parse(gemm_with("{}"));
  for (const i64 rows : {1, 16, 64}) {
    const Launch launch = ranked_candidates(spec, Target::sm_90a, {rows, rows}).at(0).plan().launches.at(0);
    EXPECT_GT(launch.work.evaluate({&rows, 1}) * launch.cluster * (launch.threads / 128), kPlannedSms)
        << rows;
  }
}

TEST(Packing, EachFormatCompilesCleanly) {
  for (const char* patch :
       {"{}", R"({"b_packing": {"format": "int4", "group": 96, "scale_dtype": "bf16", "zeros": true,
                                "shape": [4, 5122, 2880]},
                  "a_scale": {"block": [1, 128]}, "group_sizes": {"dtype": "i32"}, "activation": "swiglu"})"}) {
    expect_compiles_cleanly(gemm_with(patch), Target::sm_90a);
  }
  expect_compiles_cleanly(gemm_with(R"({"fast_accum": true})"), Target::sm_90a);
  expect_compiles_cleanly(pack4_with("{}"), Target::sm_90a);
  expect_compiles_cleanly(pack4_with(R"({"format": "int4", "scales": {"dtype": "f16"}, "zeros": {}})"),
                          Target::sm_90a);
}

}  // namespace
}  // namespace jit::test
