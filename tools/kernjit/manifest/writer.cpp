#include "tools/kernjit/manifest/writer.hpp"

#include <algorithm>

#include <fmt/format.h>
#include <jit/error.hpp>

namespace jit::tools {
namespace {

using Json = Writer::Json;

constexpr std::string_view kSwiglu = "silu(gate) * up";

// Only words from these lists reach a spec, never the text that was typed.
std::string_view choose(std::string_view flag, std::string_view typed, const Words& words) {
  if (const auto index = find_word(typed, words)) return words[*index];
  throw InputError(fmt::format("{} is \"{}\": {}", flag, typed, suggest(typed, words)));
}

// Engines serve a float32 checkpoint in bf16.
std::string_view served_as(const Node& stored) {
  for (const char* prefix : {"", "torch."}) {
    const auto is_any = [&](const Words& names) {
      return std::ranges::any_of(
          names, [&](auto name) { return is_word(stored, fmt::format("{}{}", prefix, name)); });
    };
    if (is_any({"float16", "half", "fp16", "f16"})) return "f16";
    if (is_any({"bfloat16", "bf16", "float32", "float", "fp32", "f32"})) return "bf16";
  }
  stored.fail("expected float16, bfloat16 or float32; or name the activations' dtype with --dtype");
}

std::string_view activation_dtype(const Config& config, const Serving& serving) {
  if (!serving.dtype.empty()) return choose("--dtype", serving.dtype, {"bf16", "f16"});
  const std::vector<Node> stored = config.dtypes();
  if (stored.empty()) return "bf16";
  if (served_as(stored.back()) != served_as(stored.front()))
    stored.back().fail(
        fmt::format("the top of the config says {}; choose with --dtype", stored.front().string()));
  return served_as(stored.front());
}

Json json_of(const Block& block) {
  return std::visit([](const auto& held) { return Json(held); }, block);
}

Json recipe_of(const Scaling& scaling) {
  const bool as_preset =
      !scaling.pow2 && (std::holds_alternative<std::string>(scaling.a_block) || scaling.block_k == 128);
  if (as_preset) return scaling.preset;
  return {{"preset", scaling.preset}, {"block", json_of(scaling.a_block)}, {"pow2", scaling.pow2}};
}

Json rope_of(const Rope& rope) {
  Json json = {{"style", rope.adjacent_pairs ? "gptj" : "neox"}};
  if (!rope.sections.empty()) json["sections"] = rope.sections;
  if (rope.interleaved_sections) json["interleaved"] = true;
  return json;
}

// By way of its shortest decimal: as a double, 1e-6F is 9.999999974752427e-07.
Json json_of(float value) { return Json::parse(fmt::to_string(value)); }

// `batches` is 0 for a plain matrix.
Json matrices(std::string_view dtype, i64 batches, const Json& rows, i64 columns) {
  return {{"dtype", dtype}, {"shape", batches == 0 ? Json{rows, columns} : Json{batches, rows, columns}}};
}

// What a checkpoint with one scale for a weight has, as Python describes it.
Json scale_for_each_expert() { return {{"block", "row"}, {"strides", {1, 0}}}; }

// MXFP8's scales for weights of this shape. A kernel reads them in place only if each row begins a word.
Json padded_exponents(const std::vector<i64>& shape) {
  const i64 pitch = (shape.back() + 127) / 128 * 4;
  return {{"dtype", "u8"},
          {"strides", shape.size() == 3 ? Json{shape[1] * pitch, pitch, 1} : Json{pitch, 1}}};
}

}  // namespace

Writer::Writer(const Config& config, const Serving& serving)
    : config_(config),
      serving_(serving),
      dtype_(activation_dtype(config, serving)),
      kv_dtype_(choose("--kv-dtype", serving.kv_dtype, {"e4m3", "e5m2", "bf16", "f16"})),
      kv_layout_(choose("--kv-layout", serving.kv_layout, {"kv_first", "blocks_first", "packed", "hnd"})),
      kv_scale_rule_(choose("--kv-scale-rule", serving.kv_scale_rule, {"reciprocal", "divisor"})),
      kv_block_(serving.kv_block) {
  if (kv_block_ == 0) kv_block_ = config.family().attention.latent ? 64 : 16;
}

Json Writer::quantize(const Linear& linear, const Scaling& scaling) const {
  Json spec = {{"op", "quantize"},
               {"x", matrices(dtype_, linear.heads, "M", linear.k)},
               {"recipe", recipe_of(scaling)}};
  if (scaling.scale_ub) spec["scale_ub"] = Json::object();
  return spec;
}

Json Writer::norm_and_quantize(const Linear& linear, const Scaling& scaling, bool residual) const {
  Json spec = quantize(linear, scaling);
  spec["norm"] = rms_norm(config_.family().layer_norm);
  if (residual) spec["residual"] = Json::object();
  return spec;
}

Json Writer::pack4(const Linear& linear, const FourBits& weights) const {
  const i64 groups = weights.group == 0 ? 1 : linear.k / weights.group;
  Json spec = {{"op", "pack4"},
               {"format", weights.format},
               {"codes", matrices("u8", linear.experts, linear.n, linear.k / 2)},
               {"scales", matrices(weights.scales(dtype_), linear.experts, linear.n, groups)}};
  if (weights.zeros) spec["zeros"] = Json::object();
  if (weights.format == "nvfp4") spec["tensor_scale"] = Json::object();
  return spec;
}

void Writer::as_stored(Json& spec, const std::string& name, const Scaling& scaling) const {
  if (scaling.exponents) spec[name + "_scale"].update(padded_exponents(spec[name]["shape"]));
  if (!scaling.four_bits) return;
  const FourBits& weights = *scaling.four_bits;
  Json packing = {{"format", weights.format}, {"version", kPackingVersion}, {"shape", spec[name]["shape"]}};
  if (weights.format == "int4") {
    packing["group"] = weights.group == 0 ? spec[name]["shape"].back().get<i64>() : weights.group;
    packing["scale_dtype"] = weights.scales(dtype_);
  }
  if (weights.zeros) packing["zeros"] = true;
  spec.erase(name);
  spec.erase(name + "_scale");
  spec[name + "_packing"] = packing;
}

Json Writer::gemm(const Linear& linear, const Scaling& scaling) const {
  Json spec = {{"op", "gemm"},
               {"a", matrices(scaling.quantizes_tokens() ? "e4m3" : dtype_, linear.heads, "M", linear.k)},
               {"b", matrices("e4m3", linear.heads + linear.experts, linear.n, linear.k)},
               {"a_scale", {{"block", json_of(scaling.a_block)}}},
               {"b_scale", {{"block", json_of(scaling.b_block)}}},
               {"out", {{"dtype", dtype_}}}};
  if (!scaling.quantizes_tokens()) spec.erase("a_scale");
  if (linear.experts != 0 && scaling.one_weight_scale()) spec["b_scale"] = scale_for_each_expert();
  if (scaling.gemm_layout) {
    for (const char* key : {"a_scale", "b_scale"}) spec[key]["layout"] = "gemm";
  }
  as_stored(spec, "b", scaling);
  if (linear.bias) spec["bias"]["dtype"] = dtype_;
  if (linear.experts != 0) spec["group_sizes"]["dtype"] = "i32";
  if (serving_.constant_weights) spec["constant_weights"] = true;
  if (serving_.fast_accum) spec["fast_accum"] = true;
  return spec;
}

Json Writer::gated_gemm(const Linear& linear, const Scaling& scaling) const {
  Json spec = gemm(linear, scaling);
  spec["epilogue"] = epilogue(linear.experts != 0);
  if (!scaling.quantizes_tokens()) return spec;
  spec.erase("out");
  spec["recipe"] = recipe_of(scaling);
  if (scaling.scale_ub) spec["scale_ub"] = Json::object();
  return spec;
}

Json Writer::route(const Experts& experts) const {
  Json spec = {
      {"op", "route"},
      {"logits", matrices(config_.family().experts.f32_router ? "f32" : dtype_, 0, "M", experts.all)},
      {"top_k", experts.chosen}};
  if (const Node scoring = config_["scoring_func"];
      given(scoring) && scoring.word({"softmax", "sigmoid"}) == 1)
    spec["scoring"] = "sigmoid";
  if (config_.flag("norm_topk_prob")) spec["renormalize"] = true;
  const Node method = config_["topk_method"];
  if (given(method) && method.word({"noaux_tc", "group_limited_greedy", "greedy"}) == 0)
    spec["bias"]["dtype"] = "f32";
  if (const i64 groups = config_.size_or("n_group", 1); groups > 1 && !is_word(method, "greedy")) {
    spec["groups"] = groups;
    spec["top_groups"] = config_["topk_group"].integer(1, groups);
  }
  if (const Node scale = config_["routed_scaling_factor"]; given(scale))
    spec["scale"] = json_of(scale.magnitude());
  return spec;
}

Json Writer::moe(const Experts& experts, const Scaling& scaling, bool summed_bias) const {
  const ExpertsKind& kind = config_.family().experts;
  if (kind.weighted_input && experts.chosen > 1) {
    config_["num_experts_per_tok"].fail(
        "this model weights each expert's input, and moe gives a token's experts the same one; leave out "
        "--fused-moe");
  }
  Json scale = {{"block", json_of(scaling.b_block)}};
  if (scaling.one_weight_scale() && experts.here > 1) scale = scale_for_each_expert();
  if (scaling.gemm_layout) scale["layout"] = "gemm";
  Json spec = {{"op", "moe"},
               {"x", matrices(dtype_, 0, "M", experts.hidden)},
               {"recipe", recipe_of(scaling)},
               {"w1", matrices("e4m3", experts.here, 2 * experts.width, experts.hidden)},
               {"w1_scale", scale},
               {"w2", matrices("e4m3", experts.here, experts.hidden, experts.width)},
               {"w2_scale", scale},
               {"ids", matrices("i32", 0, "M", experts.chosen)}};
  for (const char* name : {"w1", "w2"}) as_stored(spec, name, scaling);
  if (kind.bias) spec["w1_bias"]["dtype"] = dtype_;
  if (summed_bias) spec["w2_bias"]["dtype"] = dtype_;
  if (epilogue(true) != kSwiglu) spec["epilogue"] = epilogue(true);
  if (experts.here != experts.all)
    spec["expert_map"] = {{"dtype", "i32"}, {"shape", Json::array({experts.all})}};
  if (serving_.fast_accum) spec["fast_accum"] = true;
  return spec;
}

Json Writer::kv_write(const Heads& heads, const Rope& rope) const {
  Json spec = {{"op", "kv_write"}};
  spec.update(config_.family().attention.latent ? latent_cache(heads, rope) : paged_caches(heads, rope));
  if (rope.channels != 0) {
    spec["cos_sin"] = matrices(dtype_, 0, "P", rope.channels);
    spec["positions"]["dtype"] = "i64";
  }
  spec["slots"]["dtype"] = "i64";
  if (kv_scale_rule_ == "divisor" && (kv_dtype_ == "e4m3" || kv_dtype_ == "e5m2"))
    spec["scale_rule"] = kv_scale_rule_;
  return spec;
}

Json Writer::attention(const Heads& heads, const Json& keys) const {
  Json spec = {{"op", "attention"},
               {"q", {{"dtype", dtype_}, {"shape", {"M", heads.q, heads.dim}}}},
               {"k_cache", cache(heads)}};
  if (!config_.family().attention.latent) spec["v_cache"] = cache(heads);
  spec["block_table"] = {{"dtype", "i32"}, {"shape", Json::array({"sequences", "columns"})}};
  spec["q_starts"] = Json::object();
  spec.update(keys);
  return spec;
}

Json Writer::eps() const {
  const Node eps = config_["rms_norm_eps"];
  return json_of(given(eps) ? eps.magnitude() : 1e-6F);
}

Json Writer::rms_norm(Norm norm) const {
  return {{"eps", eps()}, {"weight", norm == Norm::plain ? "plain" : "one_plus"}};
}

std::string_view Writer::epilogue(bool of_experts) const {
  const ModelFamily& family = config_.family();
  if (of_experts && !family.experts.epilogue.empty()) return family.experts.epilogue;
  const Node name = config_[family.activation_key];
  if (!given(name)) return kSwiglu;
  constexpr std::pair<std::string_view, std::string_view> kGated[] = {
      {"silu", kSwiglu},
      {"swish", kSwiglu},
      {"gelu", "gelu(gate) * up"},
      {"gelu_new", "gelu_tanh(gate) * up"},
      {"gelu_pytorch_tanh", "gelu_tanh(gate) * up"},
      {"relu", "relu(gate) * up"}};
  Words names;
  for (const auto& entry : kGated) names.push_back(entry.first);
  return kGated[name.word(names)].second;
}

Json Writer::cache(const Heads& heads) const {
  Json keys = {{"dtype", kv_dtype_}, {"shape", {"blocks", kv_block_, heads.kv, heads.dim}}};
  if (!config_.family().attention.latent) keys["layout"] = kv_layout_;
  return keys;
}

// q, k and v are views of qkv_proj's output.
Json Writer::paged_caches(const Heads& heads, const Rope& rope) const {
  const auto view = [&](i64 count, i64 pitch) -> Json {
    return {{"dtype", dtype_},
            {"shape", {"M", count, heads.dim}},
            {"strides", {heads.q * heads.q_pitch + 2 * heads.kv * heads.dim, pitch, 1}}};
  };
  Json members = {{"q", view(heads.q, heads.q_pitch)},
                  {"k", view(heads.kv, heads.dim)},
                  {"v", view(heads.kv, heads.dim)},
                  {"k_cache", cache(heads)},
                  {"v_cache", cache(heads)}};
  if (rope.channels == 0) return members;
  members["rope"] = rope_of(rope);
  const AttentionKind& kind = config_.family().attention;
  if (kind.norm != Norm::none && (kind.norm_key.empty() || config_.flag(kind.norm_key)))
    members["norm"] = rms_norm(kind.norm);
  return members;
}

Json Writer::latent_cache(const Heads& heads, const Rope& rope) const {
  const i64 latent = heads.dim - rope.channels;
  Json members = {{"k", {{"dtype", dtype_}, {"shape", {"M", 1, heads.dim}}}},
                  {"k_cache", cache(heads)},
                  {"norm", {{"eps", eps()}, {"channels", {0, latent}}}},
                  {"rope", rope_of(rope)}};
  members["rope"]["channels"] = {latent, heads.dim};
  return members;
}

}  // namespace jit::tools
