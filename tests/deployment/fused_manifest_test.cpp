#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <jit/jit.hpp>

#include "tests/deployment/fixture.hpp"
#include "tests/deployment/manifests.hpp"
#include "tests/deployment/models.hpp"

namespace jit::test::deployment {
namespace {

const Serving kFused{.recipe = "block", .fused_layers = true};

// Each kernel's op, with what is fused into it.
std::string steps_of(const std::string& config, const Serving& serving) {
  std::vector<std::string> steps;
  for (const std::string& text : kernels_of(config, serving).specs) {
    const Node spec = Node::parse(text);
    steps.push_back(spec["op"].string());
    for (const std::string key : {"norm", "residual", "epilogue"}) {
      if (spec[key] && !spec["k_cache"]) steps.back() += '+' + key;
    }
  }
  return fmt::to_string(fmt::join(steps, " "));
}

bool lists(const std::string& config, const Serving& serving, std::string_view spec) {
  return std::ranges::any_of(kernels_of(config, serving).specs, [&](const std::string& listed) {
    return Spec::parse(listed).hash() == Spec::parse(spec).hash();
  });
}

TEST(FusedManifest, ADenseLayerKeepsOnePlainQuantize) {
  EXPECT_EQ(steps_of(kLlama70b, kFused),
            "quantize+norm quantize+norm+residual gemm kv_write attention quantize gemm gemm+epilogue gemm");
  EXPECT_TRUE(lists(kLlama70b, kFused, R"({"op": "quantize", "x": {"dtype": "bf16", "shape": ["T", 8192]},
      "recipe": "vllm_group", "norm": {}, "residual": {}})"));
  EXPECT_TRUE(lists(kLlama70b, kFused, R"({"op": "gemm", "a": {"dtype": "e4m3", "shape": ["T", 8192]},
      "b": {"dtype": "e4m3", "shape": [57344, 8192]}, "a_scale": {"block": [1, 128]},
      "b_scale": {"block": [128, 128]}, "activation": "swiglu", "recipe": "vllm_group"})"));
}

TEST(FusedManifest, FollowsTheFamilysNormAndActivation) {
  const std::string gemma = text_of(kGemma3, kFused);
  EXPECT_TRUE(has(gemma, R"("weight":"one_plus"},"residual":{})"));
  EXPECT_TRUE(has(gemma, "gelu_tanh(gate) * up"));
  const std::string odd = with(kLlama70b, R"("hidden_act": "mish")");
  EXPECT_TRUE(is_refused(odd, kFused, R"($.hidden_act is "mish")"));
  EXPECT_EQ(text_of(odd, {.recipe = "block"}), text_of(kLlama70b, {.recipe = "block"}));
}

TEST(FusedManifest, TheOutputKeepsTheCheckpointsBound) {
  const std::string config = with(kLlama70b, R"("quantization_config": {"quant_method": "fbgemm_fp8"})");
  EXPECT_TRUE(has(text_of(config, {.fused_layers = true}), R"(up","recipe":"fbgemm_row","scale_ub":{})"));
}

TEST(FusedManifest, ANormStaysApartIfItIsNeededIn16Bits) {
  EXPECT_EQ(steps_of(kQwen3Moe, kFused),
            "quantize+norm quantize+norm+residual gemm kv_write attention quantize gemm quantize "
            "gemm+epilogue gemm");
  EXPECT_TRUE(
      steps_of(R"({"model_type": "deepseek_v32", "text_config": {}})", kFused).starts_with("quantize gemm "));
  // Its first layer has linear attention.
  EXPECT_EQ(steps_of(R"({"model_type": "qwen3_5", "text_config": {}})", kFused),
            "quantize+norm+residual gemm kv_write attention quantize gemm gemm gemm+epilogue gemm");
}

TEST(FusedManifest, ANormStaysApartIfTheRecipeCannotTakeIt) {
  const Serving serving{.recipe = "tensor", .fused_layers = true};
  EXPECT_EQ(steps_of(kLlama70b, serving), "quantize gemm kv_write attention gemm gemm+epilogue gemm");
  EXPECT_TRUE(has(notes_of(kLlama70b, serving), "are not fused"));
}

TEST(FusedManifest, TheProgramTakesBothFlags) {
  const Program kernjit;
  write_file(kernjit / "config.json", kDeepSeekV3);
  const Outcome outcome = kernjit({"manifest", "config.json", "--fused-layers", "--fused-moe"});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(outcome.out, text_of(kDeepSeekV3, {.fused_moe = true, .fused_layers = true}));
}

}  // namespace
}  // namespace jit::test::deployment
