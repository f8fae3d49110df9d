#include "tools/kernjit/manifest/families.hpp"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace jit::tools {
namespace {

using Bias = AttentionKind::Bias;
using Window = AttentionKind::Window;

constexpr std::string_view kQwenSizes =
    R"({"hidden_size": 4096, "intermediate_size": 22016, "num_attention_heads": 32})";
constexpr std::string_view kDeepSeekSizes =
    R"({"hidden_size": 7168, "intermediate_size": 18432, "num_attention_heads": 128, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "moe_intermediate_size": 2048,
        "n_routed_experts": 256, "num_experts_per_tok": 8})";
constexpr std::string_view kGlm4Sizes =
    R"({"hidden_size": 4096, "intermediate_size": 10944, "num_attention_heads": 96,
        "moe_intermediate_size": 1408, "n_routed_experts": 128, "num_experts_per_tok": 8})";

constexpr std::string_view kGlm4Fixed = R"({"scoring_func": "sigmoid", "topk_method": "noaux_tc"})";
constexpr std::string_view kSparseMlaFixed =
    R"({"scoring_func": "sigmoid", "topk_method": "noaux_tc", "rope_interleave": true})";
constexpr std::string_view kQwenVlFixed = R"({"mrope_interleaved": true, "norm_topk_prob": true})";

constexpr AttentionKind kQwen35Attention = {.norm = Norm::one_plus, .gated = true, .linear_layers = true};

// Newer releases of transformers write num_local_experts for a family's own name.
constexpr std::string_view kQwenCount = "num_local_experts, num_experts";
constexpr std::string_view kDeepSeekCount = "num_local_experts, n_routed_experts";
constexpr std::string_view kMixtralCount = "num_experts, num_local_experts";

constexpr std::string_view kQwenDenseKeys = "decoder_sparse_step, mlp_only_layers";
constexpr std::string_view kGroupedRouting =
    "n_shared_experts, n_group, topk_group, norm_topk_prob, routed_scaling_factor";
constexpr std::string_view kQwenWindow = "use_sliding_window";
constexpr std::string_view kSwiglu = "silu(gate) * up";

constexpr ExpertsKind kGlm4Experts = {
    .count_keys = kDeepSeekCount, .dense_keys = "first_k_dense_replace", .f32_router = true};
constexpr ExpertsKind kMlaExperts = {.count_keys = "num_experts, num_local_experts, n_routed_experts",
                                     .dense_keys = "mlp_layer_types, first_k_dense_replace",
                                     .f32_router = true};

// The defaults are those of the transformers library. Gemma 3's published configs lean on them most.
constexpr ModelFamily kFamilies[] = {
    {.types = "llama",
     .default_sizes = R"({"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32})",
     .reads = "mlp_bias"},
    {.types = "llama4, llama4_text",
     .defaults = R"({"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5, "use_qk_norm": true,
                     "num_hidden_layers": 48, "no_rope_layer_interval": 4, "attention_chunk_size": 8192})",
     .default_sizes = R"({"hidden_size": 5120, "intermediate_size": 8192, "intermediate_size_mlp": 16384,
                          "num_attention_heads": 40, "num_local_experts": 16, "num_experts_per_tok": 1})",
     .fixed = R"({"scoring_func": "sigmoid"})",
     .width_key = "intermediate_size_mlp",
     .attention =
         {.norm = Norm::plain, .norm_key = "use_qk_norm", .adjacent_pairs = true, .bare_layers = true},
     .experts = {.count_keys = "num_local_experts",
                 .width_key = "intermediate_size",
                 .shared_width_key = "intermediate_size",
                 .dense_keys = "moe_layers, interleave_moe_layer_step",
                 .weighted_input = true},
     .not_covered = "the scaling of q by position in layers without RoPE",
     .note =
         "under use_qk_norm, the model's norm follows RoPE and has no weights: give kv_write weights of 1 "
         "and a cos_sin table with no attention factor"},
    {.types = "mistral",
     .defaults = R"({"num_key_value_heads": 8, "sliding_window": 4096})",
     .default_sizes = R"({"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32})",
     .attention = {.bias = Bias::none, .window = Window::every_layer}},
    {.types = "mixtral",
     .defaults = R"({"num_key_value_heads": 8, "rms_norm_eps": 1e-5})",
     .default_sizes = R"({"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32,
                          "num_local_experts": 8, "num_experts_per_tok": 2})",
     .fixed = R"({"norm_topk_prob": true})",
     .attention = {.bias = Bias::none, .window = Window::every_layer},
     .experts = {.count_keys = kMixtralCount, .width_key = "intermediate_size"}},
    {.types = "phi3",
     .defaults = R"({"rms_norm_eps": 1e-5})",
     .default_sizes = R"({"hidden_size": 3072, "intermediate_size": 8192, "num_attention_heads": 32})",
     .attention = {.bias = Bias::none, .window = Window::every_layer}},
    {.types = "qwen2",
     .defaults = R"({"num_key_value_heads": 32, "sliding_window": 4096})",
     .default_sizes = kQwenSizes,
     .attention = {.bias = Bias::qkv, .window = Window::some_layers, .window_key = kQwenWindow}},
    {.types = "qwen3",
     .defaults = R"({"num_key_value_heads": 32, "head_dim": 128, "sliding_window": 4096})",
     .default_sizes = kQwenSizes,
     .attention = {.norm = Norm::plain, .window = Window::some_layers, .window_key = kQwenWindow}},
    {.types = "qwen3_moe",
     .defaults = R"({"num_key_value_heads": 4, "sliding_window": 4096})",
     .default_sizes = R"({"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 32,
                          "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8})",
     .reads = "norm_topk_prob",
     .attention = {.norm = Norm::plain, .window = Window::every_layer, .window_key = kQwenWindow},
     .experts = {.count_keys = kQwenCount, .dense_keys = kQwenDenseKeys, .epilogue = kSwiglu}},
    {.types = "qwen3_vl, qwen3_vl_text",
     .defaults = R"({"num_key_value_heads": 32, "head_dim": 128, "mrope_section": [24, 20, 20]})",
     .default_sizes = kQwenSizes,
     .fixed = kQwenVlFixed,
     .attention = {.norm = Norm::plain}},
    {.types = "qwen3_vl_moe, qwen3_vl_moe_text",
     .defaults = R"({"num_key_value_heads": 16, "mrope_section": [24, 20, 20]})",
     .default_sizes = R"({"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16,
                          "moe_intermediate_size": 1408, "num_experts": 60, "num_experts_per_tok": 4})",
     .fixed = kQwenVlFixed,
     .attention = {.norm = Norm::plain},
     .experts = {.count_keys = kQwenCount, .dense_keys = kQwenDenseKeys}},
    {.types = "qwen3_5, qwen3_5_text",
     .defaults = R"({"num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25,
                     "mrope_section": [11, 11, 10], "num_hidden_layers": 32, "full_attention_interval": 4,
                     "linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_num_value_heads": 32,
                     "linear_value_head_dim": 128})",
     .default_sizes = R"({"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 16})",
     .fixed = kQwenVlFixed,
     .layer_norm = Norm::one_plus,
     .attention = kQwen35Attention},
    {.types = "qwen3_5_moe, qwen3_5_moe_text",
     .defaults = R"({"num_key_value_heads": 2, "head_dim": 256, "partial_rotary_factor": 0.25,
                     "mrope_section": [11, 11, 10], "num_hidden_layers": 40, "full_attention_interval": 4,
                     "linear_num_key_heads": 16, "linear_key_head_dim": 128, "linear_num_value_heads": 32,
                     "linear_value_head_dim": 128, "shared_expert_intermediate_size": 512})",
     .default_sizes = R"({"hidden_size": 2048, "num_attention_heads": 16, "moe_intermediate_size": 512,
                          "num_experts": 256, "num_experts_per_tok": 8})",
     .fixed = kQwenVlFixed,
     .layer_norm = Norm::one_plus,
     .attention = kQwen35Attention,
     .experts = {.count_keys = "num_experts", .shared_width_key = "shared_expert_intermediate_size"},
     .not_covered = "the shared expert's gate"},
    {.types = "gemma3, gemma3_text",
     .defaults = R"({"hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8,
                     "num_key_value_heads": 4, "head_dim": 256, "hidden_activation": "gelu_pytorch_tanh",
                     "sliding_window": 4096, "query_pre_attn_scalar": 256})",
     .activation_key = "hidden_activation",
     .layer_norm = Norm::one_plus,
     .attention = {.norm = Norm::one_plus,
                   .window = Window::some_layers,
                   .scale_key = "query_pre_attn_scalar"}},
    {.types = "deepseek_v3, kimi_k2, kimi_k25",
     .defaults = R"({"first_k_dense_replace": 3, "n_shared_experts": 1, "q_lora_rank": 1536,
                     "scoring_func": "sigmoid", "topk_method": "noaux_tc", "n_group": 8, "topk_group": 4,
                     "norm_topk_prob": true, "routed_scaling_factor": 2.5})",
     .default_sizes = kDeepSeekSizes,
     .reads = "n_shared_experts, scoring_func, topk_method, n_group, topk_group, norm_topk_prob, "
              "routed_scaling_factor",
     .attention = {.latent = true},
     .experts = {.count_keys = kDeepSeekCount,
                 .dense_keys = "first_k_dense_replace, moe_layer_freq",
                 .epilogue = kSwiglu,
                 .f32_router = true}},
    {.types = "deepseek_v32",
     .defaults = R"({"first_k_dense_replace": 3, "n_shared_experts": 1, "q_lora_rank": 1536, "n_group": 8,
                     "topk_group": 4, "norm_topk_prob": true, "routed_scaling_factor": 2.5,
                     "index_n_heads": 64, "index_head_dim": 128})",
     .default_sizes = kDeepSeekSizes,
     .fixed = kSparseMlaFixed,
     .reads = kGroupedRouting,
     .attention = {.latent = true, .indexer = true},
     .experts = kMlaExperts},
    {.types = "glm4_moe",
     .defaults = R"({"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5,
                     "first_k_dense_replace": 1, "n_shared_experts": 1, "topk_group": 1,
                     "norm_topk_prob": true})",
     .default_sizes = kGlm4Sizes,
     .fixed = kGlm4Fixed,
     .reads = kGroupedRouting,
     .attention = {.bias = Bias::qkv_as_configured, .norm = Norm::plain, .norm_key = "use_qk_norm"},
     .experts = kGlm4Experts},
    {.types = "glm4v_moe, glm4v_moe_text",
     .defaults = R"({"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5,
                     "mrope_section": [8, 12, 12], "attention_bias": true, "first_k_dense_replace": 1,
                     "n_shared_experts": 1, "topk_group": 1, "norm_topk_prob": true})",
     .default_sizes = kGlm4Sizes,
     .fixed = kGlm4Fixed,
     .reads = kGroupedRouting,
     .attention = {.bias = Bias::qkv_as_configured},
     .experts = kGlm4Experts},
    {.types = "glm4_moe_lite",
     .defaults = R"({"rms_norm_eps": 1e-5, "n_shared_experts": 1, "q_lora_rank": 768, "topk_group": 1,
                     "norm_topk_prob": true, "routed_scaling_factor": 1.8})",
     .default_sizes = R"({"hidden_size": 2048, "intermediate_size": 10240, "num_attention_heads": 20,
                          "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64,
                          "v_head_dim": 256, "moe_intermediate_size": 1536, "n_routed_experts": 64,
                          "num_experts_per_tok": 4})",
     .fixed = R"({"scoring_func": "sigmoid", "topk_method": "noaux_tc", "first_k_dense_replace": 1})",
     .reads = kGroupedRouting,
     .attention = {.latent = true},
     .experts = kMlaExperts},
    {.types = "glm_moe_dsa",
     .defaults = R"({"rms_norm_eps": 1e-5, "first_k_dense_replace": 3, "n_shared_experts": 1,
                     "q_lora_rank": 2048, "topk_group": 1, "norm_topk_prob": true,
                     "routed_scaling_factor": 2.5, "index_n_heads": 32, "index_head_dim": 128})",
     .default_sizes = R"({"hidden_size": 6144, "intermediate_size": 12288, "num_attention_heads": 64,
                          "kv_lora_rank": 512, "qk_nope_head_dim": 192, "qk_rope_head_dim": 64,
                          "v_head_dim": 256, "moe_intermediate_size": 2048, "n_routed_experts": 256,
                          "num_experts_per_tok": 8})",
     .fixed = kSparseMlaFixed,
     .reads = kGroupedRouting,
     .attention = {.latent = true, .indexer = true},
     .experts = kMlaExperts},
    {.types = "minimax_m2",
     .defaults = R"({"num_key_value_heads": 8, "head_dim": 128})",
     .default_sizes = R"({"hidden_size": 3072, "intermediate_size": 1536, "num_attention_heads": 48,
                          "num_local_experts": 256, "num_experts_per_tok": 8})",
     .fixed = R"({"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": true})",
     .attention = {.bias = Bias::none, .rotary_key = "rotary_dim"},
     .experts = {.count_keys = kMixtralCount, .width_key = "intermediate_size"},
     .not_covered = "the norms of q and k, which span all heads and must run in place before kv_write"},
    {.types = "gpt_oss",
     .defaults = R"({"num_key_value_heads": 8, "head_dim": 64, "rms_norm_eps": 1e-5, "attention_bias": true,
                     "sliding_window": 128})",
     .default_sizes = R"({"hidden_size": 2880, "intermediate_size": 2880, "num_attention_heads": 64,
                          "num_local_experts": 128, "num_experts_per_tok": 4})",
     .fixed = R"({"norm_topk_prob": true})",
     .attention = {.window = Window::some_layers, .sinks = true},
     .experts = {.count_keys = kMixtralCount,
                 .width_key = "intermediate_size",
                 .epilogue = "min(gate, 7) * sigmoid(1.702 * min(gate, 7)) * (clamp(up, -7, 7) + 1)",
                 .bias = true},
     .note =
         "the checkpoint's experts alternate gate and up: reorder their weights and biases to all of gate, "
         "then all of up, before they are quantized or packed"},
};

}  // namespace

bool ModelFamily::ignores(std::string_view key) const {
  return find_word(key, split_list(kOptionalKeys)) && !find_word(key, split_list(reads));
}

const ModelFamily& family_of(const Node& model_type) {
  Words known;
  for (const ModelFamily& family : kFamilies) {
    const Words types = split_list(family.types);
    if (model_type.is_string() && find_word(model_type.string(), types)) return family;
    known.insert(known.end(), types.begin(), types.end());
  }
  // The nearest name is no help: that family has other kernels.
  std::ranges::sort(known);
  model_type.fail(
      fmt::format("for a model of any type, run it once with KERNJIT_RECORD=model.json, which writes its "
                  "manifest, or if Transformers runs it, use python -m kernjit.transformers. A config is "
                  "enough for these types: {}",
                  fmt::join(known, ", ")));
}

}  // namespace jit::tools
