#include <set>

#include <fmt/format.h>
#include <jit/jit.hpp>

#include "tests/deployment/fixture.hpp"
#include "tests/deployment/manifests.hpp"
#include "tests/deployment/models.hpp"

namespace jit::test::deployment {
namespace {

std::string quantized(const std::string& how) { return with(kLlama70b, R"("quantization_config": )" + how); }

std::string compressed(const std::string& weights, const std::string& inputs) {
  return quantized(fmt::format(R"({{"quant_method": "compressed-tensors", "config_groups": {{"group_0": {{
      "weights": {{"type": "float", "num_bits": 8, {}}}, "input_activations": {}}}}}}})",
                               weights, inputs));
}

std::string int4(const std::string& weights) {
  return quantized(fmt::format(R"({{"quant_method": "compressed-tensors", "config_groups": {{"group_0": {{
      "weights": {{"type": "int", "num_bits": 4, {}}}, "input_activations": null}}}}}})",
                               weights));
}

TEST(ModelManifest, PacksInt4Checkpoints) {
  const std::string grouped = int4(R"("strategy": "group", "group_size": 128, "symmetric": false)");
  EXPECT_TRUE(has(text_of(grouped, {.ranks = 8}),
                  R"("shape":[8192,3584],"group":128,"scale_dtype":"bf16","zeros":true})"));
  EXPECT_TRUE(
      has(text_of(grouped, {.ranks = 8}), R"("scales":{"dtype":"bf16","shape":[8192,28]},"zeros":{}})"));
  EXPECT_TRUE(has(text_of(int4(R"("strategy": "channel")"), {.ranks = 8}),
                  R"("shape":[8192,3584],"group":3584,"scale_dtype":"bf16"})"));
  EXPECT_TRUE(is_refused(int4(R"("strategy": "group", "group_size": 96)"), {}, "group_size is 96"));
  EXPECT_TRUE(is_refused(int4(R"("strategy": "group", "group_size": 16)"), {}, "group_size is 16"));
  EXPECT_TRUE(
      is_refused(int4(R"("strategy": "group", "group_size": 32, "actorder": "group")"), {}, "actorder"));
  EXPECT_TRUE(is_refused(int4(R"("strategy": "group", "group_size": 1024)"), {.ranks = 8}, "cuts a block"));
}

TEST(ModelManifest, TokensIn16BitsAreNeverQuantized) {
  const std::string config = int4(R"("strategy": "group", "group_size": 128)");
  EXPECT_FALSE(has(text_of(config, {}), "quantize"));
  const std::string fused = text_of(config, {.fused_layers = true});
  EXPECT_FALSE(has(fused, "a_scale"));
  EXPECT_TRUE(has(fused, R"("recipe":"none","norm")"));
  EXPECT_TRUE(has(fused,
                  R"("out":{"dtype":"bf16"},"b_packing":{"format":"int4","version":1,"shape":[57344,8192],)"
                  R"("group":128,"scale_dtype":"bf16"},"epilogue":"silu(gate) * up")"));
  const std::string nvfp4 = quantized(R"({"quant_method": "modelopt", "quant_algo": "NVFP4"})");
  EXPECT_TRUE(has(text_of(nvfp4, {}), R"("scales":{"dtype":"e4m3","shape":[8192,512]},"tensor_scale":{})"));
}

TEST(ModelManifest, PacksAwqAndGptqWithTheirOwnScales) {
  const auto bare = [](const char* method, const char* keys) {
    return quantized(fmt::format(R"({{"quant_method": "{}", "bits": 4, {}}})", method, keys));
  };
  EXPECT_TRUE(has(text_of(bare("awq", R"("version": "GEMM")"), {.ranks = 8}),
                  R"("shape":[8192,3584],"group":128,"scale_dtype":"f16","zeros":true})"));
  EXPECT_TRUE(has(text_of(bare("gptq", R"("group_size": -1, "desc_act": true)"), {.ranks = 8}),
                  R"("shape":[8192,3584],"group":3584,"scale_dtype":"f16"})"));
  EXPECT_TRUE(is_refused(bare("gptq", R"("desc_act": true)"), {}, "desc_act"));
}

TEST(ModelManifest, SplitsEachFamilyOverTheRanks) {
  EXPECT_EQ(weights_of(kLlama70b, {.ranks = 8, .recipe = "rowwise"}),
            "1280x8192 8192x1024 7168x8192 8192x3584");
  EXPECT_EQ(weights_of(kMistral, {.recipe = "rowwise"}), "6144x5120 5120x4096 28672x5120 5120x14336");
  EXPECT_EQ(weights_of(kQwen2, {.ranks = 2, .recipe = "rowwise"}),
            "2304x3584+ 3584x1792 18944x3584 3584x9472");
  EXPECT_EQ(weights_of(kGemma3, {.recipe = "rowwise"}), "4096x2560 2560x2048 20480x2560 2560x10240");
  EXPECT_EQ(
      weights_of(kDeepSeekV3, {.ranks = 8}),
      "2112x7168 3072x1536 4096x512 16x512x128 16x128x512 7168x2048 4608x7168 7168x2304 512x7168 7168x256 "
      "256x512x7168 256x7168x256");
}

TEST(ModelManifest, CopiesKvHeadsWhenThereAreFewerThanRanks) {
  EXPECT_EQ(weights_of(kQwen3Moe, {.ranks = 8, .recipe = "rowwise"}),
            "768x2048 2048x512 128x192x2048 128x2048x96");
  EXPECT_TRUE(has(text_of(kQwen3Moe, {.ranks = 8, .recipe = "rowwise"}),
                  R"("k":{"dtype":"bf16","shape":["M",1,128],"strides":[768,128,1]})"));
}

TEST(ModelManifest, OnlyTheFirstRankAddsASummedBias) {
  EXPECT_EQ(weights_of(with(kLlama70b, R"("attention_bias": true)"), {.ranks = 8, .recipe = "rowwise"}),
            "1280x8192+ 8192x1024+ 8192x1024 7168x8192 8192x3584");
}

TEST(ModelManifest, GemmKeysAreSetOnRequest) {
  const auto gemm_of = [](const Serving& serving) {
    return Node::parse(kernels_of(kLlama70b, serving).specs.at(1));
  };
  EXPECT_FALSE(gemm_of({.recipe = "rowwise", .fast_accum = true})["constant_weights"].flag());
  EXPECT_TRUE(gemm_of({.recipe = "rowwise", .fast_accum = true})["fast_accum"].flag());
  EXPECT_TRUE(gemm_of({.recipe = "rowwise", .constant_weights = true})["constant_weights"].flag());
}

TEST(ModelManifest, Experts) {
  const Serving whole{.ranks = 8, .expert_parallel = true, .max_tokens = 100, .recipe = "tensor"};
  EXPECT_TRUE(has(weights_of(kQwen3Moe, whole), "16x1536x2048 16x2048x768"));
  EXPECT_TRUE(has(text_of(kQwen3Moe, whole), R"("group_sizes":{"dtype":"i32"},"dims":{"M":[1,800]})"));
  EXPECT_TRUE(has(text_of(kQwen3Moe, whole), R"("b_scale":{"block":"row","strides":[1,0]})"));
  EXPECT_TRUE(has(kernels_of(kQwen3Moe, {.ranks = 8, .recipe = "block"}).notes.back(), "experts has K = 96"));
}

TEST(ModelManifest, FusedExpertsTakeThePlaceOfGroupedGemms) {
  const std::string deepseek = text_of(kDeepSeekV3, {.ranks = 8, .max_tokens = 100, .fused_moe = true});
  EXPECT_FALSE(has(deepseek, "group_sizes"));
  EXPECT_FALSE(has(deepseek, "[1,800]"));
  EXPECT_TRUE(has(deepseek, R"("w2":{"dtype":"e4m3","shape":[256,7168,256]})"));
  EXPECT_TRUE(has(deepseek,
                  R"("logits":{"dtype":"f32","shape":["M",256]},"top_k":8,"scoring":"sigmoid",)"
                  R"("renormalize":true,"bias":{"dtype":"f32"},"groups":8,"top_groups":4,"scale":2.5,)"));

  Serving serving{.recipe = "block", .fused_moe = true};
  EXPECT_TRUE(has(text_of(kQwen3Moe, serving), R"({"dtype":"bf16","shape":["M",128]},"top_k":8,"dims")"));
  EXPECT_EQ(text_of(kLlama70b, serving), text_of(kLlama70b, {.recipe = "block"}));
  serving.ranks = 8;
  EXPECT_TRUE(has(kernels_of(kQwen3Moe, serving).notes.back(), "experts has K = 96"));
}

TEST(ModelManifest, Attention) {
  EXPECT_TRUE(has(text_of(kGemma3, {.recipe = "block"}), R"("norm":{"eps":1e-06,"weight":"one_plus"})"));
  EXPECT_TRUE(has(text_of(kQwen3Moe, {.recipe = "block"}), R"("norm":{"eps":1e-05,"weight":"plain"})"));
  const std::string mistral =
      text_of(kMistral, {.recipe = "block", .kv_dtype = "f16", .kv_layout = "HND", .kv_block = 32});
  EXPECT_FALSE(has(mistral, "norm") || has(mistral, "bf16"));
  EXPECT_TRUE(has(mistral, R"("v_cache":{"dtype":"f16","shape":["blocks",32,8,128],"layout":"hnd"})"));
  for (const std::string dtype : {"e5m2", "f16"}) {
    const std::string text =
        text_of(kMistral, {.recipe = "block", .kv_dtype = dtype, .kv_scale_rule = "divisor"});
    EXPECT_EQ(has(text, R"("scale_rule":"divisor")"), dtype == "e5m2");
  }
}

TEST(ModelManifest, TakesTheRecipeFromTheCheckpoint) {
  const std::pair<std::string, const char*> same_as[] = {
      {quantized(R"({"quant_method": "fp8", "weight_block_size": [128, 128]})"), "block"},
      {compressed(R"("strategy": "tensor")", R"({"type": "float", "strategy": "tensor", "dynamic": true})"),
       "tensor"},
      {quantized(R"({"quant_method": "fp8", "activation_scheme": "static"})"), "static"},
      {quantized(R"({"quant_method": "modelopt", "quant_algo": "FP8"})"), "static"},
      {compressed(R"("strategy": "channel")", R"({"type": "float", "strategy": "token"})"), "mslk_row"},
      {compressed(R"("strategy": "tensor")", R"({"type": "float", "strategy": "tensor", "dynamic": false})"),
       "static"},
      {compressed(R"("strategy": "block", "block_structure": [128, 128])", R"({"type": "float"})"), "block"},
  };
  for (const auto& [config, recipe] : same_as)
    EXPECT_EQ(text_of(config, {}), text_of(kLlama70b, {.recipe = recipe})) << config;
  EXPECT_TRUE(
      has(text_of(quantized(R"({"quant_method": "fbgemm_fp8"})"), {}), R"("fbgemm_row","scale_ub":{})"));
  EXPECT_TRUE(has(
      text_of(quantized(R"({"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"})"),
              {}),
      R"("pow2":true)"));
  EXPECT_TRUE(has(text_of(kDeepSeekV3, {.recipe = "rowwise"}), "fbgemm_row"));
}

TEST(ModelManifest, C20_TakesPyTorchsNameForE4m3) {
  const auto in = [](const char* name) {
    return quantized(
        fmt::format(R"({{"quant_method": "fp8", "fmt": "{}", "weight_block_size": [128, 128]}})", name));
  };
  EXPECT_EQ(text_of(in("float8_e4m3fn"), {}), text_of(in("e4m3"), {}));
  EXPECT_TRUE(is_refused(in("float8_e4m3fnuz"), {}, "$.quantization_config.fmt"));
}

TEST(ModelManifest, L3_FindsTheFormatWhereverItsToolDeclaresIt) {
  const std::string expected = text_of(kLlama70b, {.recipe = "static"});
  const std::string groups = R"({"config_groups": {
      "attention": {"targets": ["LlamaAttention"], "weights": null},
      "linear": {"weights": {"type": "float", "strategy": "tensor"},
                 "input_activations": {"type": "float", "strategy": "tensor"}}}})";
  for (const std::string& config :
       {quantized(R"({"quant_algo": "FP8"})"), with(kLlama70b, R"("compression_config": )" + groups),
        with(kLlama70b, R"("compression_config": {"quantization_config": )" + groups + '}')}) {
    EXPECT_EQ(text_of(config, {}), expected) << config;
  }
  const Program kernjit;
  write_file(kernjit / "config.json", kLlama70b);
  write_file(kernjit / "hf_quant_config.json", R"({"quantization": {"quant_algo": "FP8"}})");
  EXPECT_EQ(kernjit({"manifest", "config.json"}).out, expected);
  write_file(kernjit / "hf_quant_config.json", R"({"quantization": {"quant_algo": "NVFP4_AWQ"}})");
  EXPECT_TRUE(refused(kernjit({"manifest", "config.json"}), "hf_quant_config.json"));
}

TEST(ModelManifest, L5_ASavedCheckpointKeepsItsRecipe) {
  EXPECT_EQ(text_of(quantized(R"({"quant_method": "fp8", "kernjit_recipe": "te_1x128"})"), {}),
            text_of(kLlama70b, {.recipe = "te_1x128"}));
}

TEST(ModelManifest, TheProgramPrintsTheManifestAndNamesWhatIsLeft) {
  const Program kernjit;
  write_file(kernjit / "config.json", kGemma3);
  const Outcome outcome =
      kernjit({"manifest", "config.json", "--tp", "2", "--recipe", "block", "--max-tokens", "64"});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(outcome.out, text_of(kGemma3, {.ranks = 2, .max_tokens = 64, .recipe = "block"}));
  EXPECT_TRUE(has(outcome.err, "the vision tower"));
}

TEST(ModelManifest, BadInputIsNamed) {
  const Program kernjit;
  const auto run = [&](const std::string& config, Arguments flags = {}) {
    write_file(kernjit / "config.json", config);
    flags.insert(flags.begin(), {"manifest", "config.json"});
    return kernjit(flags);
  };
  EXPECT_TRUE(refused(run(kLlama70b), "--recipe"));
  EXPECT_TRUE(refused(run(kLlama70b, {"--recipe", "rowise"}), R"(did you mean "rowwise")"));
  EXPECT_TRUE(refused(run(kDeepSeekV3, {"--tp", "3"}), "num_attention_heads is 128: --tp 3"));
  EXPECT_TRUE(refused(run(kQwen2, {"--tp", "7", "--recipe", "block"}), "num_key_value_heads is 4"));
  EXPECT_TRUE(refused(run(kDeepSeekV3, {"--tp", "0"}), "--tp"));
  EXPECT_TRUE(refused(run(kDeepSeekV3, {"--kv-layout", R"(hnd"})"}), "--kv-layout"));
  EXPECT_TRUE(refused(run(R"({"model_type": "mamba"})"), "deepseek_v3"));
  EXPECT_TRUE(
      refused(run(R"({"model_type": "llama", "hidden_size": NaN})", {"--recipe", "block"}), "$.hidden_size"));
  EXPECT_TRUE(refused(run(quantized(R"({"quant_method": "hqq"})")), R"(quant_method is "hqq")"));
  EXPECT_TRUE(
      refused(run(compressed(R"("strategy": "channel")", R"({"type": "int"})")), "input_activations"));
  EXPECT_TRUE(refused(run("{\"a\": \"\\"), "not valid JSON"));
  EXPECT_TRUE(refused(run(quantized(R"({"quant_method": "fp8", "weight_block_size": [16, 16]})")),
                      "a multiple of 32"));
  std::string groups = R"({"quant_method": "compressed-tensors", "config_groups": {"last": 0)";
  for (int i = 0; i < 256; ++i) groups += fmt::format(R"(, "{}": 0)", i);
  EXPECT_TRUE(refused(run(quantized(groups + "}}")), "at most 256 groups"));
  EXPECT_TRUE(refused(run("[]"), "expected an object"));
  EXPECT_TRUE(refused(kernjit({"manifest", "absent.json"}), "No such file"));
}

TEST(ModelManifest, WordsCountInAnyLetterCase) {
  const auto text = [](const std::string& method, const std::string& format, const std::string& dtype) {
    const std::string how = fmt::format(
        R"({{"quant_method": "{}", "scale_fmt": "{}", "weight_block_size": [128, 128]}})", method, format);
    return text_of(with(quantized(how), fmt::format(R"("dtype": "{}")", dtype)), {});
  };
  const std::string loud = text("FP8", "UE8M0", "torch.Float16");
  EXPECT_EQ(loud, text("fp8", "ue8m0", "float16"));
  EXPECT_TRUE(has(loud, R"("pow2":true)") && has(loud, R"("f16")"));
}

const Serving kRowwise{.recipe = "rowwise"};

TEST(ModelManifest, C19_TakesEachNameOfADtype) {
  const auto typed = [](const std::string& name) { return with(kQwen2, R"("torch_dtype": ")" + name + '"'); };
  for (const char* name : {"half", "torch.half", "fp16", "float16"})
    EXPECT_EQ(text_of(typed(name), kRowwise), text_of(kQwen2, {.recipe = "rowwise", .dtype = "f16"})) << name;
  for (const char* name : {"bfloat16", "float32", "float", "auto"})
    EXPECT_EQ(text_of(typed(name), kRowwise), text_of(kQwen2, kRowwise)) << name;
  EXPECT_TRUE(is_refused(typed("int8"), kRowwise, R"($.torch_dtype is "int8")"));
  EXPECT_TRUE(has(text_of(typed("int8"), {.recipe = "rowwise", .dtype = "bf16"}), "bf16"));
  EXPECT_TRUE(
      is_refused(R"({"dtype": "bfloat16", "text_config": {"model_type": "llama", "torch_dtype": "half"}})",
                 kRowwise, "$.text_config.torch_dtype"));
}

TEST(ModelManifest, C19_FindsRotarySettingsWhereverTheyAre) {
  const auto text = [](const std::string& members) { return text_of(with(kQwen2, members), kRowwise); };
  const std::string quarter = text(R"("partial_rotary_factor": 0.25)");
  EXPECT_TRUE(has(quarter, R"(["P",32])"));
  EXPECT_EQ(text(R"("rope_parameters": {"partial_rotary_factor": 0.25}, "partial_rotary_factor": 1)"),
            quarter);
  EXPECT_EQ(text(R"("rope_scaling": {"type": "yarn", "partial_rotary_factor": 0.25})"), quarter);
  EXPECT_EQ(text(R"("rope_parameters": {"rope_theta": 1e6}, "partial_rotary_factor": 0.25)"), quarter);

  const std::string by_layer = text(R"("rope_parameters": {"full_attention": {"partial_rotary_factor": 0.25},
                                                           "sliding_attention": {"rope_type": "default"}})");
  EXPECT_TRUE(has(by_layer, R"(["P",32])") && has(by_layer, R"(["P",128])"));
  EXPECT_TRUE(has(text(R"("rope_parameters": {"mrope_section": [24, 20, 20], "mrope_interleaved": true})"),
                  R"("rope":{"style":"neox","sections":[24,20,20],"interleaved":true})"));
  for (const auto& [settings, key] : {std::pair(R"({"mrope_section": [1, 2, 3]})", "mrope_section"),
                                      {R"({"rope_type": "proportional"})", "rope_type"},
                                      {R"({"partial_rotary_factor": 2})", "partial_rotary_factor"}}) {
    EXPECT_TRUE(is_refused(with(kQwen2, fmt::format(R"("rope_parameters": {})", settings)), kRowwise,
                           fmt::format("$.rope_parameters.{}", key)));
  }
}

TEST(ModelManifest, C19_ATextConfigTakesItsFamilysDefaultsAndNothingFromTheTop) {
  const auto weights = [](const std::string& text_config) {
    return weights_of(
        R"({"model_type": "llava", "hidden_size": 1024, "num_attention_heads": 16, "head_dim": 64,
                          "attention_bias": true, "text_config": )" +
            text_config + '}',
        kRowwise);
  };
  EXPECT_EQ(weights(R"({"model_type": "llama"})"), "12288x4096 4096x4096 22016x4096 4096x11008");
  EXPECT_EQ(weights(R"({"model_type": "mistral"})"), "6144x4096 4096x4096 28672x4096 4096x14336");
  EXPECT_EQ(weights(R"({"model_type": "qwen3", "num_attention_heads": 64})"),
            "16384x4096 4096x8192 44032x4096 4096x22016");
  EXPECT_EQ(weights(R"({"model_type": "qwen3_moe"})"), "2560x2048 2048x2048 128x1536x2048 128x2048x768");
  EXPECT_EQ(weights(R"({"model_type": "deepseek_v3"})"), weights_of(kDeepSeekV3, kRowwise));
  EXPECT_TRUE(is_refused(R"({"model_type": "llama"})", kRowwise, "$.hidden_size is missing"));
  EXPECT_TRUE(
      is_refused(with(kMistral, R"("num_key_value_heads": 5)"), kRowwise, "$.num_key_value_heads is 5"));
}

TEST(ModelManifest, C19_LatentAttentionHasItsBiases) {
  EXPECT_TRUE(weights_of(with(kDeepSeekV3, R"("attention_bias": true)"), {.ranks = 8})
                  .starts_with("2112x7168+ 3072x1536 4096x512 16x512x128 16x128x512 7168x2048+ 7168x2048 "));
}

TEST(ModelManifest, C19_ASliceMustNotCutABlockOfTheCheckpointsScales) {
  const auto in_blocks = [](const std::string& config, int rows = 128) {
    return with(
        config,
        fmt::format(R"("quantization_config": {{"quant_method": "fp8", "weight_block_size": [{}, 128]}})",
                    rows));
  };
  EXPECT_TRUE(is_refused(in_blocks(kQwen3Moe), {.ranks = 4},
                         "weight_block_size is [128,128]: with --tp 4, experts has a part of N = 192"));
  EXPECT_TRUE(is_refused(in_blocks(kQwen3Moe, 64), {.ranks = 4}, "experts has K = 192"));
  EXPECT_TRUE(is_refused(in_blocks(with(kLlama70b, R"("head_dim": 64)")), {.ranks = 8},
                         "qkv_proj has a part of N = 64"));
  EXPECT_TRUE(has(weights_of(in_blocks(kQwen3Moe), {.ranks = 4, .expert_parallel = true}), "32x1536x2048"));
  EXPECT_TRUE(has(weights_of(in_blocks(kQwen3Moe), {.ranks = 2}), "128x768x2048"));
}

TEST(ModelManifest, C19_DynamicFp8ScalesEachToken) {
  for (const char* rest : {"", R"(, "activation_scheme": "dynamic", "weight_block_size": null)"}) {
    const std::string text = text_of(quantized(fmt::format(R"({{"quant_method": "fp8"{}}})", rest)), {});
    EXPECT_TRUE(has(text, R"("recipe":"mslk_row")"));
    EXPECT_TRUE(has(text, R"("a_scale":{"block":"row"},"b_scale":{"block":"tensor"})"));
  }
}

TEST(ModelManifest, EverySpecParsesAndComesOnce) {
  for (const char* config : {kLlama70b, kMistral, kQwen2, kQwen3Moe, kGemma3, kDeepSeekV3}) {
    for (const char* recipe :
         {"rowwise", "block", "tensor", "static", "mslk_row", "deepgemm_1x128", "te_1x128"}) {
      const Manifest manifest = Manifest::parse(text_of(config, {.ranks = 4, .recipe = recipe}));
      ASSERT_EQ(manifest.errors, std::vector<std::string>()) << recipe << " for " << config;
      std::set<std::string> hashes;
      for (const Manifest::Item& item : manifest.items)
        EXPECT_TRUE(hashes.insert(item.spec.hash()).second) << item.spec.canonical();
    }
  }
}

TEST(ModelManifest, MeetsAnEnginesOwnSpecOfTheMlaCache) {
  const Spec asked = Spec::parse(R"({"op": "kv_write", "k": {"dtype": "bf16", "shape": ["T", 1, 576]},
      "norm": {"eps": 1e-6, "channels": [0, 512]}, "rope": {"style": "gptj", "channels": [512, 576]},
      "cos_sin": {"dtype": "bf16", "shape": ["P", 64]}, "positions": {"dtype": "i64"}, "slots": {"dtype": "i64"},
      "k_cache": {"dtype": "e4m3", "shape": ["pages", 64, 1, 576]}})");
  std::set<std::string> hashes;
  for (const std::string& spec : kernels_of(kDeepSeekV3, {.ranks = 8}).specs)
    hashes.insert(Spec::parse(spec).hash());
  EXPECT_TRUE(hashes.contains(asked.hash()));
}

}  // namespace
}  // namespace jit::test::deployment
