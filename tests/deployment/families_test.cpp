#include <set>

#include <fmt/format.h>
#include <jit/jit.hpp>

#include "tests/deployment/fixture.hpp"
#include "tests/deployment/manifests.hpp"

namespace jit::test::deployment {
namespace {

const Serving kRowwise{.recipe = "rowwise"};
const Serving kFusedMoe{.recipe = "rowwise", .fused_moe = true};

// Each size differs from the others, so a shape shows which keys it came from.
std::string small(std::string_view type, const std::string& members = R"("rope_scaling": null)") {
  return with(fmt::format(R"({{"model_type": "{}", "hidden_size": 384, "num_attention_heads": 4,
      "num_key_value_heads": 2, "head_dim": 128, "intermediate_size": 640, "moe_intermediate_size": 96,
      "num_local_experts": 8, "num_experts_per_tok": 1}})",
                          type),
              members);
}

// Every size is the family's default.
std::string by_default(std::string_view type, std::string_view members = "") {
  return fmt::format(R"({{"model_type": "{}", "text_config": {{{}}}}})", type, members);
}

TEST(ModelFamilies, MixtralHasOnlyExpertsAndAlwaysRenormalizes) {
  const std::string config = small("mixtral", R"("attention_bias": true, "norm_topk_prob": false)");
  EXPECT_EQ(weights_of(config, kRowwise), "1024x384 384x512 8x1280x384 8x384x640");
  EXPECT_TRUE(has(text_of(config, kFusedMoe), R"("shape":["M",8]},"top_k":1,"renormalize":true,"dims")"));
}

// Which family reads which key is from its modeling file in Transformers.
TEST(ModelFamilies, C20_AKeyThatAModelIgnoresChangesNothing) {
  const auto expect_read_by = [](const std::string& members, const std::set<std::string_view>& readers) {
    for (const char* type :
         {"llama",       "llama4",      "mistral",      "mixtral",      "phi3",      "qwen2",
          "qwen3",       "qwen3_moe",   "qwen3_vl",     "qwen3_vl_moe", "qwen3_5",   "qwen3_5_moe",
          "gemma3",      "deepseek_v3", "deepseek_v32", "glm4_moe",     "glm4v_moe", "glm4_moe_lite",
          "glm_moe_dsa", "minimax_m2",  "gpt_oss"}) {
      const std::string head = R"("head_dim": 256, "mrope_section": null)";
      const bool changes = text_of(by_default(type, head + ", " + members), kFusedMoe) !=
                           text_of(by_default(type, head), kFusedMoe);
      EXPECT_EQ(changes, readers.contains(type)) << type << ": " << members;
    }
  };
  const std::set<std::string_view> grouped = {"deepseek_v3", "deepseek_v32",  "glm4_moe",
                                              "glm4v_moe",   "glm4_moe_lite", "glm_moe_dsa"};
  expect_read_by(R"("mlp_bias": true)", {"llama"});
  expect_read_by(R"("n_shared_experts": 3)", grouped);
  expect_read_by(R"("n_group": 2, "topk_group": 1)", grouped);
  expect_read_by(R"("routed_scaling_factor": 7)", grouped);
  expect_read_by(R"("norm_topk_prob": false)", grouped);
  expect_read_by(R"("norm_topk_prob": true)", {"qwen3_moe"});
  expect_read_by(R"("scoring_func": "sigmoid", "topk_method": "noaux_tc")", {});
  expect_read_by(R"("first_k_dense_replace": 2, "moe_layer_freq": 2)", {});
  expect_read_by(R"("decoder_sparse_step": 2)", {"qwen3_moe", "qwen3_vl_moe"});
  EXPECT_EQ(weights_of(small("mistral", R"("attention_bias": true)"), kRowwise),
            "1024x384 384x512 1280x384 384x640");
}

TEST(ModelFamilies, Phi) {
  const std::string config =
      small("phi3", R"("partial_rotary_factor": 0.75, "rope_scaling": {"type": "longrope"})");
  EXPECT_EQ(weights_of(config, kRowwise), "1024x384 384x512 1280x384 384x640");
  EXPECT_TRUE(has(text_of(config, kRowwise), R"(["P",96])"));
}

std::string llama4(const std::string& members) {
  return small("llama4_text", R"("intermediate_size_mlp": 768, "num_hidden_layers": 2, )" + members);
}

TEST(ModelFamilies, Llama4HasDenseLayersOnlyBetweenSparseOnes) {
  const std::string sparse = "1280x384 384x640 8x1280x384 8x384x640";
  for (const char* members :
       {R"("moe_layers": null)", R"("moe_layers": [0, 1], "interleave_moe_layer_step": 2)"})
    EXPECT_EQ(weights_of(llama4(members), kRowwise), "1024x384 384x512 " + sparse);
  for (const char* members : {R"("interleave_moe_layer_step": 2)", R"("moe_layers": [1])"})
    EXPECT_EQ(weights_of(llama4(members), kRowwise), "1024x384 384x512 1536x384 384x768 " + sparse);
}

TEST(ModelFamilies, Llama4HasLayersWithAndWithoutRope) {
  const char* rotary = R"("rope":{"style":"gptj"},"norm":{"eps":1e-05,"weight":"plain"})";
  const char* bare = R"("layout":"kv_first"},"slots")";
  for (const char* members : {R"("no_rope_layers": [1, 0])", R"("no_rope_layer_interval": 2)"}) {
    const std::string text = text_of(llama4(members), kRowwise);
    EXPECT_TRUE(has(text, rotary) && has(text, bare)) << members;
  }
  EXPECT_FALSE(has(text_of(llama4(R"("no_rope_layers": [])"), kRowwise), bare));
  EXPECT_FALSE(has(text_of(llama4(R"("no_rope_layers": [0, 0])"), kRowwise), "rope"));
  EXPECT_FALSE(has(text_of(llama4(R"("use_qk_norm": false)"), kRowwise), "norm"));
  EXPECT_TRUE(is_refused(llama4(R"("no_rope_layers": [1, 2])"), kRowwise, "$.no_rope_layers[1]"));
}

TEST(ModelFamilies, Llama4WeightsAnExpertsInput) {
  EXPECT_TRUE(has(text_of(by_default("llama4"), kFusedMoe), R"("top_k":1,"scoring":"sigmoid","dims")"));
  EXPECT_TRUE(has(notes_of(by_default("llama4"), kFusedMoe), "multiply x by route's weight"));
  const std::string two = by_default("llama4", R"("num_experts_per_tok": 2)");
  EXPECT_TRUE(is_refused(two, kFusedMoe, "num_experts_per_tok is 2: this model weights each expert's input"));
  EXPECT_TRUE(has(text_of(two, kRowwise), "group_sizes"));
}

TEST(ModelFamilies, Glm) {
  const std::string config = small("glm4_moe", R"("attention_bias": true, "use_qk_norm": true)");
  EXPECT_EQ(weights_of(config, kRowwise),
            "1024x384+ 384x512 1280x384 384x640 192x384 384x96 8x192x384 8x384x96");
  const std::string text = text_of(config, kFusedMoe);
  EXPECT_TRUE(
      has(text, R"("norm":{"eps":1e-05,"weight":"plain"},"cos_sin":{"dtype":"bf16","shape":["P",64]})"));
  EXPECT_TRUE(has(text, R"("f32","shape":["M",8]},"top_k":1,"scoring":"sigmoid","renormalize":true,"bias")"));
  EXPECT_FALSE(has(text_of(small("glm4_moe"), kRowwise), "norm"));
  EXPECT_TRUE(has(text_of(small("glm4v_moe_text"), kRowwise), R"("sections":[8,12,12]})"));
}

TEST(ModelFamilies, AListOfMlpTypesDecidesOverACount) {
  const auto weights = [](std::string_view types) {
    return weights_of(by_default("glm4_moe_lite", fmt::format(R"("mlp_layer_types": {})", types)), kRowwise);
  };
  EXPECT_TRUE(has(weights("null"), "20480x2048"));
  EXPECT_TRUE(has(weights(R"(["sparse", "dense"])"), "20480x2048"));
  EXPECT_FALSE(has(weights(R"(["sparse"])"), "20480x2048"));
}

TEST(ModelFamilies, KimiIsDeepSeekV3) {
  const std::string deepseek = text_of(by_default("deepseek_v3"), kFusedMoe);
  EXPECT_EQ(text_of(by_default("kimi_k2"), kFusedMoe), deepseek);
  EXPECT_EQ(text_of(by_default("kimi_k25", R"("model_type": "kimi_k2")"), kFusedMoe), deepseek);
}

TEST(ModelFamilies, TheIndexerIsWholeOnEveryRank) {
  const Serving serving{.ranks = 8, .recipe = "block"};
  EXPECT_TRUE(
      weights_of(by_default("deepseek_v32"), serving).starts_with("2112x7168 3072x1536 8192x1536 128x7168 "));
  EXPECT_TRUE(
      weights_of(by_default("glm_moe_dsa"), serving).starts_with("2624x6144 2048x2048 4096x2048 128x6144 "));
  EXPECT_TRUE(has(notes_of(by_default("deepseek_v32"), serving), "the indexer's weights_proj"));
  EXPECT_TRUE(is_refused(by_default("deepseek_v32", R"("q_lora_rank": null)"), serving, "q_lora_rank"));
}

TEST(ModelFamilies, MiniMaxLeavesItsNormOutOfKvWrite) {
  const std::string config = small("minimax_m2", R"("rotary_dim": 64, "use_qk_norm": true)");
  EXPECT_EQ(weights_of(config, kRowwise), "1024x384 384x512 8x1280x384 8x384x640");
  EXPECT_TRUE(
      has(text_of(config, kRowwise), R"({"style":"neox"},"cos_sin":{"dtype":"bf16","shape":["P",64]})"));
  EXPECT_TRUE(has(notes_of(config, kRowwise), "span all heads"));
  EXPECT_TRUE(has(text_of(config, kFusedMoe), R"("scoring":"sigmoid","renormalize":true,"bias")"));
  EXPECT_TRUE(has(text_of(with(config, R"("partial_rotary_factor": 0.25)"), kRowwise), R"(["P",32])"));
  for (const std::string count : {"63", "130"})
    EXPECT_TRUE(
        is_refused(small("minimax_m2", R"("rotary_dim": )" + count), kRowwise, "$.rotary_dim is " + count));
}

TEST(ModelFamilies, GptOssHasBiasesThatOnlyOneRankAdds) {
  const std::string config = small("gpt_oss");
  Serving serving{.ranks = 2, .recipe = "rowwise"};
  EXPECT_EQ(weights_of(config, serving), "512x384+ 384x256+ 384x256 8x640x384+ 8x384x320+ 8x384x320");
  serving.fused_moe = true;
  const char* without = R"("w1_bias":{"dtype":"bf16"},"epilogue":"min(gate, 7))";
  EXPECT_TRUE(has(text_of(config, serving), without));
  EXPECT_TRUE(has(text_of(config, serving), R"("w2_bias":{"dtype":"bf16"},"epilogue")"));
  serving.expert_parallel = true;
  EXPECT_FALSE(has(text_of(config, serving), without));
  serving.fused_moe = false;
  EXPECT_TRUE(weights_of(config, serving).ends_with(" 4x1280x384+ 4x384x640+"));
}

TEST(ModelFamilies, GptOssHasItsExpertsInMxfp4) {
  const std::string config = small("gpt_oss", R"("quantization_config": {"quant_method": "mxfp4"})");
  const std::string text = text_of(config, {.fused_moe = true});
  EXPECT_TRUE(has(text, R"("w2_packing":{"format":"mxfp4","version":1,"shape":[8,384,640]})"));
  EXPECT_TRUE(has(text, R"({"op":"pack4","format":"mxfp4","codes":{"dtype":"u8","shape":[8,1280,192]})"));
  EXPECT_FALSE(has(text, R"("op":"gemm")"));
  EXPECT_TRUE(has(text_of(config, {}), R"("b_packing":{"format":"mxfp4","version":1,"shape":[8,1280,384]})"));
  EXPECT_TRUE(has(notes_of(config, {}), "in 16 bits"));
  const std::string whole =
      with(by_default("gpt_oss"), R"("quantization_config": {"quant_method": "mxfp4"})");
  EXPECT_TRUE(is_refused(whole, {.ranks = 4}, "K = 720 on each rank, which cuts a block of 32"));
  EXPECT_TRUE(has(notes_of(config, kRowwise), "alternate gate and up"));
}

TEST(ModelFamilies, Qwen3VlAlwaysInterleavesItsSections) {
  for (const char* type : {"qwen3_vl_text", "qwen3_vl_moe_text"}) {
    EXPECT_TRUE(has(text_of(small(type, R"("rope_scaling": {"mrope_interleaved": false})"), kRowwise),
                    R"("sections":[24,20,20],"interleaved":true},"norm")"));
  }
  EXPECT_EQ(weights_of(small("qwen3_vl_moe"), kRowwise), "1024x384 384x512 8x192x384 8x384x96");
  EXPECT_TRUE(has(text_of(small("qwen3_vl_moe"), kFusedMoe), "renormalize"));
}

TEST(ModelFamilies, Qwen35HasGatedAndLinearAttention) {
  const Serving serving{.ranks = 2, .recipe = "rowwise"};
  const std::string config = by_default("qwen3_5_moe", R"("linear_num_value_heads": 48)");
  EXPECT_EQ(weights_of(config, serving),
            "4608x2048 2048x2048 8192x2048 2048x3072 512x2048 2048x256 256x512x2048 256x2048x256");
  const std::string text = text_of(config, serving);
  EXPECT_TRUE(has(text, R"("q":{"dtype":"bf16","shape":["M",8,256],"strides":[4608,512,1]})"));
  EXPECT_TRUE(has(text, R"("k":{"dtype":"bf16","shape":["M",1,256],"strides":[4608,256,1]})"));
  EXPECT_TRUE(has(text, R"([11,11,10],"interleaved":true},"norm":{"eps":1e-06,"weight":"one_plus"})"));
  EXPECT_TRUE(has(notes_of(config, serving), "in_proj_a"));
}

TEST(ModelFamilies, Qwen35ListsOnlyTheLayersThatItHas) {
  const auto layers = [](std::string_view type) {
    return by_default("qwen3_5", fmt::format(R"("layer_types": ["{}"])", type));
  };
  EXPECT_EQ(weights_of(layers("full_attention"), kRowwise), "10240x4096 4096x4096 24576x4096 4096x12288");
  EXPECT_EQ(weights_of(layers("linear_attention"), kRowwise), "12288x4096 4096x4096 24576x4096 4096x12288");
  EXPECT_FALSE(has(text_of(layers("linear_attention"), kRowwise), "kv_write"));
  EXPECT_TRUE(is_refused(layers("window"), kRowwise, R"(layer_types[0] is "window")"));
}

// What each attention spec has after its operands.
std::string attention_of(const std::string& config) {
  std::string found;
  for (const std::string& spec : kernels_of(config, kRowwise).specs) {
    constexpr std::string_view kLastOperand = R"("q_starts":{},)";
    if (const size_t at = spec.find(kLastOperand); at != std::string::npos)
      found += '{' + spec.substr(0, spec.find(R"("dims")")).substr(at + kLastOperand.size()) + '}';
  }
  return found;
}

TEST(ModelFamilies, AttentionComesOnceForEachKindOfLayer) {
  const std::pair<std::string, const char*> cases[] = {
      {by_default("llama", R"("sliding_window": 9)"), "{}"},
      {by_default("mistral"), R"({"window":4096,})"},
      {by_default("mistral", R"("sliding_window": null)"), "{}"},
      {by_default("qwen3", R"("sliding_window": 9)"), "{}"},
      {by_default("qwen3", R"("sliding_window": 9, "use_sliding_window": true)"), R"({"window":9,}{})"},
      {by_default("gemma3", R"("query_pre_attn_scalar": 64)"),
       R"({"softmax_scale":0.125,"window":4096,}{"softmax_scale":0.125,})"},
      {by_default("gpt_oss"), R"({"sinks":{},"window":128,}{"sinks":{},})"},
      {by_default("llama4"), R"j({"mask":"floor(q_pos / 8192) == floor(kv_pos / 8192)",}{})j"},
      {by_default("glm4_moe_lite"), R"({"v_channels":512,"softmax_scale":0.0625,})"},
      {by_default("deepseek_v32"), ""},
      {by_default("qwen3_5", R"("layer_types": ["linear_attention"])"), ""}};
  for (const auto& [config, expected] : cases) EXPECT_EQ(attention_of(config), expected) << config;
  EXPECT_TRUE(
      has(attention_of(by_default("deepseek_v3", R"("rope_scaling": {"factor": 40, "mscale_all_dim": 1})")),
          R"("softmax_scale":0.135233)"));
}

TEST(ModelFamilies, TheExpertsEpilogueFollowsTheConfig) {
  EXPECT_TRUE(has(text_of(small("mixtral", R"("hidden_act": "gelu")"), kFusedMoe), R"j("gelu(gate) * up")j"));
  EXPECT_TRUE(
      is_refused(small("mixtral", R"("hidden_act": "mish")"), kFusedMoe, R"($.hidden_act is "mish")"));
}

TEST(ModelFamilies, AnUnknownTypeIsToldWhatWorks) {
  const Program kernjit;
  for (const char* config : {R"({"model_type": "ministral"})", R"({"model_type": 3})", "{}"}) {
    write_file(kernjit / "config.json", config);
    const Outcome outcome = kernjit({"manifest", "config.json"});
    EXPECT_TRUE(refused(outcome, "KERNJIT_RECORD=model.json"));
    EXPECT_TRUE(has(outcome.err, "minimax_m2, mistral, mixtral"));
    EXPECT_FALSE(has(outcome.err, "did you mean"));
  }
}

TEST(ModelFamilies, EverySpecParsesAndComesOnce) {
  for (const char* type :
       {"mixtral", "llama4", "phi3", "glm4_moe", "glm4v_moe", "glm4_moe_lite", "glm_moe_dsa", "kimi_k2",
        "deepseek_v32", "minimax_m2", "gpt_oss", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"}) {
    // GLM-4's default sizes give no head that RoPE can turn, and MLA does not read this key.
    const std::string config =
        by_default(type, std::string_view(type).starts_with("glm4") ? R"("head_dim": 128)" : "");
    for (const char* recipe : {"rowwise", "block", "tensor", "static", "te_1x128"}) {
      for (const bool fused : {false, true}) {
        std::set<std::string> hashes;
        for (const std::string& spec :
             kernels_of(config, {.ranks = 2, .recipe = recipe, .fused_moe = fused, .fused_layers = fused})
                 .specs)
          EXPECT_TRUE(hashes.insert(Spec::parse(spec).hash()).second) << type << ": " << spec;
      }
    }
  }
}

}  // namespace
}  // namespace jit::test::deployment
