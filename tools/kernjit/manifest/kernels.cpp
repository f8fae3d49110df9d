#include "tools/kernjit/manifest/kernels.hpp"

#include <algorithm>
#include <set>

#include <fmt/format.h>
#include <jit/error.hpp>
#include <jit/spec.hpp>
#include <nlohmann/json.hpp>

#include "tools/kernjit/manifest/layers.hpp"
#include "tools/kernjit/manifest/scaling.hpp"

namespace jit::tools {
namespace {

// Not the typed specs: they give only the canonical form, which buries what matters among the defaults.
using Json = nlohmann::ordered_json;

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

// Specs, less their "dims".
class Writer {
 public:
  Writer(const Config& config, const Serving& serving)
      : config_(config),
        serving_(serving),
        dtype_(activation_dtype(config, serving)),
        kv_dtype_(choose("--kv-dtype", serving.kv_dtype, {"e4m3", "e5m2", "bf16", "f16"})),
        kv_layout_(choose("--kv-layout", serving.kv_layout, {"kv_first", "blocks_first", "packed", "hnd"})),
        kv_scale_rule_(choose("--kv-scale-rule", serving.kv_scale_rule, {"reciprocal", "divisor"})),
        kv_block_(serving.kv_block) {
    if (kv_block_ == 0) kv_block_ = config.family().latent_attention ? 64 : 16;
  }

  Json quantize(const Linear& linear, const Scaling& scaling) const {
    Json spec = {{"op", "quantize"},
                 {"x", matrices(dtype_, linear.heads, "M", linear.k)},
                 {"recipe", recipe_of(scaling)}};
    if (scaling.scale_ub) spec["scale_ub"] = Json::object();
    return spec;
  }

  Json gemm(const Linear& linear, const Scaling& scaling) const {
    Json spec = {{"op", "gemm"},
                 {"a", matrices("e4m3", linear.heads, "M", linear.k)},
                 {"b", matrices("e4m3", linear.heads + linear.experts, linear.n, linear.k)},
                 {"a_scale", {{"block", json_of(scaling.a_block)}}},
                 {"b_scale", {{"block", json_of(scaling.b_block)}}},
                 {"out", {{"dtype", dtype_}}}};
    if (linear.experts != 0 && scaling.one_weight_scale()) spec["b_scale"] = scale_for_each_expert();
    if (scaling.gemm_layout) {
      for (const char* key : {"a_scale", "b_scale"}) spec[key]["layout"] = "gemm";
    }
    if (linear.bias) spec["bias"]["dtype"] = dtype_;
    if (linear.experts != 0) spec["group_sizes"]["dtype"] = "i32";
    if (serving_.constant_weights) spec["constant_weights"] = true;
    if (serving_.fast_accum) spec["fast_accum"] = true;
    return spec;
  }

  Json route(const Experts& experts) const {
    Json spec = {{"op", "route"},
                 {"logits", matrices(config_.family().f32_router ? "f32" : dtype_, 0, "M", experts.all)},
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

  Json moe(const Experts& experts, const Scaling& scaling) const {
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
    if (experts.here != experts.all)
      spec["expert_map"] = {{"dtype", "i32"}, {"shape", Json::array({experts.all})}};
    if (serving_.fast_accum) spec["fast_accum"] = true;
    return spec;
  }

  Json kv_write(const Heads& heads, const Rope& rope) const {
    Json spec = {{"op", "kv_write"}};
    spec.update(config_.family().latent_attention ? latent_cache(heads, rope) : paged_caches(heads, rope));
    spec["cos_sin"] = matrices(dtype_, 0, "P", rope.channels);
    spec["positions"]["dtype"] = "i64";
    spec["slots"]["dtype"] = "i64";
    if (kv_scale_rule_ == "divisor" && (kv_dtype_ == "e4m3" || kv_dtype_ == "e5m2"))
      spec["scale_rule"] = kv_scale_rule_;
    return spec;
  }

 private:
  Json eps() const {
    const Node eps = config_["rms_norm_eps"];
    return json_of(given(eps) ? eps.magnitude() : 1e-6F);
  }

  Json cache(const Heads& heads) const {
    return {{"dtype", kv_dtype_}, {"shape", {"blocks", kv_block_, heads.kv, heads.dim}}};
  }

  // q, k and v are views of qkv_proj's output.
  Json paged_caches(const Heads& heads, const Rope& rope) const {
    const auto view = [&](i64 count) -> Json {
      return {{"dtype", dtype_},
              {"shape", {"M", count, heads.dim}},
              {"strides", {(heads.q + 2 * heads.kv) * heads.dim, heads.dim, 1}}};
    };
    Json paged = cache(heads);
    paged["layout"] = kv_layout_;
    Json members = {{"q", view(heads.q)}, {"k", view(heads.kv)}, {"v", view(heads.kv)},
                    {"k_cache", paged},   {"v_cache", paged},    {"rope", rope_of(rope)}};
    if (const auto norm = config_.family().norm; norm != ModelFamily::Norm::none)
      members["norm"] = {{"eps", eps()}, {"weight", norm == ModelFamily::Norm::plain ? "plain" : "one_plus"}};
    return members;
  }

  Json latent_cache(const Heads& heads, const Rope& rope) const {
    const i64 latent = heads.dim - rope.channels;
    Json members = {{"k", {{"dtype", dtype_}, {"shape", {"M", 1, heads.dim}}}},
                    {"k_cache", cache(heads)},
                    {"norm", {{"eps", eps()}, {"channels", {0, latent}}}},
                    {"rope", rope_of(rope)}};
    members["rope"]["channels"] = {latent, heads.dim};
    return members;
  }

  const Config& config_;
  const Serving& serving_;
  std::string_view dtype_, kv_dtype_, kv_layout_, kv_scale_rule_;
  int kv_block_;
};

std::string checked(std::string spec) {
  try {
    Spec::parse(spec);
  } catch (const InputError& error) {
    throw InputError(
        fmt::format("this model needs a kernel that is not supported: {}\n{}", error.what(), spec));
  }
  return spec;
}

std::vector<std::string> notes_on(const Config& config, const Serving& serving) {
  std::string left = "attention, the norms between layers, activations, the embedding and lm_head";
  if (!config.family().experts_key.empty())
    left +=
        serving.fused_moe ? "; the router's projection" : "; the router, and the sorting of tokens by expert";
  if (config.family().latent_attention) left += "; the norm and RoPE of MLA's queries";
  if (config.size_or("num_nextn_predict_layers", 0) > 0) left += "; multi-token prediction's eh_proj";
  if (given(config.shared("vision_config"))) left += "; the vision tower and its projector";
  const bool quantized = given(config.shared("quantization_config"));
  if (!quantized) left += "; quantizing the weights as they are loaded";

  std::vector<std::string> notes = {"not covered: " + left};
  if (quantized && !serving.recipe.empty())
    notes.emplace_back("--recipe overrides the config's quantization_config");
  return notes;
}

// Empty unless a block of scales straddles two ranks, or in a checkpoint two matrices that are fused.
std::string cut_block(const Linear& linear, const Scaling& scaling) {
  if (linear.k_seam % scaling.block_k != 0) {
    return fmt::format("{} has K = {} on each rank, which cuts a block of {}", linear.name, linear.k,
                       scaling.block_k);
  }
  if (!scaling.stored_block || linear.n_seam % scaling.block_n == 0) return "";
  return fmt::format("{} has a part of N = {} on each rank, which cuts a block of {}", linear.name,
                     linear.n_seam, scaling.block_n);
}

}  // namespace

ModelKernels model_kernels(const Config& config, const Serving& serving) {
  const Writer writer(config, serving);
  const std::vector<Scaling> scalings = serving.recipe.empty()
                                            ? checkpoint_scalings(config.shared("quantization_config"))
                                            : std::vector{named_scaling(serving.recipe)};
  const Layers layers = layers_of(config, serving);
  ModelKernels kernels{.notes = notes_on(config, serving)};

  // Bounds are not part of a kernel's identity, so a spec that is met twice keeps the wider.
  std::vector<std::pair<Json, i64>> found;
  const auto add = [&](const Json& spec, i64 rows_per_token) {
    auto same = std::ranges::find(found, spec, &decltype(found)::value_type::first);
    if (same == found.end()) same = found.emplace(same, spec, 0);
    same->second = std::max(same->second, rows_per_token * serving.max_tokens);
  };
  std::set<std::string> cut;
  for (const Linear& linear : layers.linears) {
    for (const Scaling& scaling : scalings) {
      if (linear.experts == 0 || !serving.fused_moe) {
        add(writer.quantize(linear, scaling), linear.rows_per_token);
        add(writer.gemm(linear, scaling), linear.rows_per_token);
      }
      const std::string problem = cut_block(linear, scaling);
      if (problem.empty()) continue;
      if (scaling.stored_block) {
        scaling.stored_block.fail(fmt::format(
            "with --tp {}, {}. Use fewer ranks{}, or quantize the weights again and name that --recipe",
            serving.ranks, problem, linear.experts != 0 ? " or --expert-parallel" : ""));
      }
      cut.insert(problem + ": its weights must be quantized after they are split");
    }
    if (&linear != &layers.linears.front()) continue;
    for (const Rope& rope : layers.heads.ropes) add(writer.kv_write(layers.heads, rope), 1);
  }
  if (layers.experts && serving.fused_moe) {
    add(writer.route(*layers.experts), 1);
    for (const Scaling& scaling : scalings) {
      add(writer.moe(*layers.experts, scaling), 1);
      if (scaling.scale_ub)
        kernels.notes.emplace_back("moe has no scale_ub: the experts' scales are unbounded");
    }
  }

  kernels.notes.insert(kernels.notes.end(), cut.begin(), cut.end());
  for (auto& [spec, rows] : found) {
    spec["dims"]["M"] = {1, rows};
    kernels.specs.push_back(checked(spec.dump()));
  }
  return kernels;
}

}  // namespace jit::tools
