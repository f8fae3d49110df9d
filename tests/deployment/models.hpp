#pragma once

// Configs with the keys and quirks of published ones.
namespace jit::test::deployment {

inline constexpr const char* kLlama70b =
    R"({"model_type": "llama", "torch_dtype": "bfloat16", "hidden_size": 8192,
  "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8, "rope_scaling": null})";

inline constexpr const char* kMistral = R"({"model_type": "mistral", "dtype": "float16", "hidden_size": 5120,
  "head_dim": 128, "intermediate_size": 14336, "num_attention_heads": 32, "sliding_window": null})";

inline constexpr const char* kQwen2 = R"({"model_type": "qwen2", "hidden_size": 3584, "head_dim": null,
  "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4})";

inline constexpr const char* kQwen3Moe = R"({"model_type": "qwen3_moe", "hidden_size": 2048, "head_dim": 128,
  "intermediate_size": 6144, "moe_intermediate_size": 768, "num_attention_heads": 32, "num_key_value_heads": 4,
  "num_experts": 128, "num_experts_per_tok": 8, "decoder_sparse_step": 1, "mlp_only_layers": [],
  "rms_norm_eps": 1e-05})";

inline constexpr const char* kGemma3 = R"({"model_type": "gemma3", "torch_dtype": "bfloat16",
  "text_config": {"model_type": "gemma3_text", "hidden_size": 2560, "intermediate_size": 10240},
  "vision_config": {"hidden_size": 1152, "num_attention_heads": 16},
  "limits": [NaN, Infinity, -Infinity], "note": "a \" null \\"})";

inline constexpr const char* kDeepSeekV3 = R"({"model_type": "deepseek_v3", "hidden_size": 7168,
  "num_attention_heads": 128, "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
  "qk_rope_head_dim": 64, "v_head_dim": 128, "first_k_dense_replace": 3, "intermediate_size": 18432,
  "moe_intermediate_size": 2048, "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8,
  "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}})";

// Every kind of layer, small enough for the cpu target.
inline constexpr const char* kToy = R"({"model_type": "qwen3_moe", "hidden_size": 64, "head_dim": 32,
  "moe_intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "num_experts": 4,
  "num_experts_per_tok": 2})";

}  // namespace jit::test::deployment
