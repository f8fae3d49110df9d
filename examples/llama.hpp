// What decoder.cpp runs: a Llama's sizes, the specs of its kernels, and its weights in FP8.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>

#include <jit/jit.hpp>

#include "arena.hpp"
#include "checkpoint.hpp"

namespace llama {

using enum jit::DType;
using jit::Outputs;
using jit::Tensor;
using std::int64_t;
using Ids = std::vector<int64_t>;

constexpr int64_t kPage = 16;       // Tokens in a page of the cache.
constexpr int64_t kMostRows = 256;  // Tokens in a step. A longer prompt takes several.

struct Sizes {
  const nlohmann::json& config;
  int64_t width = config.at("hidden_size"), inner = config.at("intermediate_size");
  int64_t heads = config.at("num_attention_heads"), kv_heads = config.value("num_key_value_heads", heads);
  int64_t channels = config.value("head_dim", width / std::max<int64_t>(heads, 1));
  int64_t vocabulary = config.at("vocab_size");
  int64_t q_width = heads * channels, kv_width = kv_heads * channels, qkv_width = q_width + 2 * kv_width;
  int64_t piece = std::gcd(width, 128);  // kv_gather sees a row as heads of this size.
};

// Every spec has the tokens of a step as the name M, so its variants can all be compiled ahead.
struct Kernels {
  jit::Runtime& runtime;
  const Sizes& model;

  jit::DimSpecs dims = {{"M", {.max = kMostRows}}};
  jit::ScaleSpec scales = {.block = std::array<int64_t, 2>{1, 64}, .layout = "gemm"};
  jit::RecipeSpec recipe = {.preset = "vllm_group", .block = scales.block, .scale_layout = "gemm"};
  jit::KvCacheSpec cache = {e4m3, {"pages", kPage, model.kv_heads, model.channels}};
  jit::KvScaleSpec cache_scales = {.per = "token_head"};

  jit::Kernel norm_with(const jit::RecipeSpec& output) const {
    const jit::NormSpec rms = {.eps = model.config.at("rms_norm_eps").get<float>()};
    return runtime.get_kernel(
        jit::QuantizeSpec{.x = {bf16, {"M", model.width}}, .recipe = output, .norm = rms, .dims = dims});
  }
  jit::Kernel gemm(int64_t k, const Ids& parts, jit::GemmSpec spec) const {
    spec.a = {e4m3, {"M", k}}, spec.a_scale = scales, spec.dims = dims;
    for (const int64_t n : parts) spec.b_parts.push_back({{e4m3, {n, k}}, scales});
    return runtime.get_kernel(spec);
  }
  jit::TensorSpec slice(int64_t heads) const {
    return {bf16, {"M", heads, model.channels}, {model.qkv_width, model.channels, 1}};
  }

  jit::Kernel quantize = runtime.get_kernel(
      jit::QuantizeSpec{.x = {bf16, {"N", "K"}}, .recipe = recipe, .dims = {{"K", {.multiple_of = 16}}}});
  jit::Kernel gather =
      runtime.get_kernel(jit::KvGatherSpec{.k_cache = {bf16, {"N", model.width / model.piece, model.piece}},
                                           .k = {bf16, {"M", model.width / model.piece, model.piece}}});
  jit::Kernel norm = norm_with(recipe), last_norm = norm_with({.preset = "none"});
  jit::Kernel qkv = gemm(model.width, {model.q_width, model.kv_width, model.kv_width}, {.out = {bf16}});
  jit::Kernel kv_write =
      runtime.get_kernel(jit::KvWriteSpec{.q = slice(model.heads),
                                          .k = slice(model.kv_heads),
                                          .v = slice(model.kv_heads),
                                          .rope = jit::RopeSpec{},
                                          .cos_sin = jit::TensorSpec{f32, {"P", model.channels}},
                                          .k_cache = cache,
                                          .v_cache = cache,
                                          .k_scale = cache_scales,
                                          .v_scale = cache_scales,
                                          .dims = dims});
  jit::Kernel attention =
      runtime.get_kernel(jit::AttentionSpec{.q = {bf16, {"M", model.heads, model.channels}},
                                            .k_cache = cache,
                                            .v_cache = cache,
                                            .k_scale = cache_scales,
                                            .v_scale = cache_scales,
                                            .block_table = {i64, {"S", "columns"}},
                                            .q_starts = jit::TensorSpec{},
                                            .recipe = recipe,
                                            .dims = dims});
  jit::Kernel out = gemm(model.q_width, {model.width}, {.out = {bf16}, .accumulate = true});
  jit::Kernel gate_up =
      gemm(model.width, {model.inner, model.inner}, {.activation = "swiglu", .recipe = recipe});
  jit::Kernel down = gemm(model.inner, {model.width}, {.out = {bf16}, .accumulate = true});
  // The output layer stays in 16 bits: FP8 logits often misorder a close race.
  jit::Kernel head = runtime.get_kernel(jit::GemmSpec{.a = {bf16, {"M", model.width}},
                                                      .b = {bf16, {model.vocabulary, model.width}},
                                                      .out = {f32},
                                                      .dims = dims});
};

using Parts = std::vector<Outputs>;  // The matrices that one GEMM takes, each with its "q" and "scale".

struct Layer {
  Tensor attention_gain, mlp_gain;
  Parts qkv, out, gate_up, down;
};

struct Weights {
  std::vector<Layer> layers;
  Tensor embedding, last_gain, head, cos_sin;

  Weights(const Checkpoint& checkpoint, const Kernels& kernels, Arena& arena, int64_t positions) {
    const Sizes& model = kernels.model;
    Arena staging(kernels.runtime.target() != "cpu");
    const auto read = [&](const std::string& name, const Ids& shape) {
      return checkpoint.read(name + ".weight", shape, arena);
    };
    const auto fp8 = [&](const std::string& name, int64_t n, int64_t k) {
      staging.wait();
      staging.reset();
      const Tensor weight = checkpoint.read(name + ".weight", {n, k}, staging);
      return jit::call(kernels.quantize, {{"x", weight}}, arena.allocator());
    };
    for (int i = 0; i < model.config.at("num_hidden_layers").get<int>(); ++i) {
      const std::string at = "model.layers." + std::to_string(i) + '.';
      layers.push_back({read(at + "input_layernorm", {model.width}),
                        read(at + "post_attention_layernorm", {model.width}),
                        {fp8(at + "self_attn.q_proj", model.q_width, model.width),
                         fp8(at + "self_attn.k_proj", model.kv_width, model.width),
                         fp8(at + "self_attn.v_proj", model.kv_width, model.width)},
                        {fp8(at + "self_attn.o_proj", model.width, model.q_width)},
                        {fp8(at + "mlp.gate_proj", model.inner, model.width),
                         fp8(at + "mlp.up_proj", model.inner, model.width)},
                        {fp8(at + "mlp.down_proj", model.width, model.inner)}});
    }
    last_gain = read("model.norm", {model.width});
    embedding = read("model.embed_tokens", {model.vocabulary, model.width});
    const bool tied = model.config.value("tie_word_embeddings", false);
    head = tied ? embedding : read("lm_head", {model.vocabulary, model.width});

    const double theta = model.config.value("rope_theta", 10000.0);
    std::vector<float> table;
    for (int64_t position = 0; position < positions; ++position) {
      for (int64_t c = 0, half = model.channels / 2; c < model.channels; ++c) {
        const double angle = position * std::pow(theta, -1.0 * (c % half) / half);
        table.push_back(c < half ? std::cos(angle) : std::sin(angle));
      }
    }
    cos_sin = arena.tensor(f32, {positions, model.channels}, table.data());
  }
};

}  // namespace llama
