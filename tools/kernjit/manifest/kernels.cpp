#include "tools/kernjit/manifest/kernels.hpp"

#include <algorithm>
#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <jit/error.hpp>
#include <jit/spec.hpp>

#include "tools/kernjit/manifest/layers.hpp"
#include "tools/kernjit/manifest/scaling.hpp"

namespace jit::tools {
namespace {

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

// The members of specs, up to their "dims".
class Writer {
 public:
  Writer(const Config& config, const Serving& serving)
      : config_(config),
        dtype_(activation_dtype(config, serving)),
        kv_dtype_(choose("--kv-dtype", serving.kv_dtype, {"e4m3", "e5m2", "bf16", "f16"})),
        kv_layout_(choose("--kv-layout", serving.kv_layout, {"kv_first", "blocks_first", "packed", "hnd"})),
        kv_block_(serving.kv_block) {
    if (serving.constant_weights) gemm_options_ += R"(,"constant_weights":true)";
    if (serving.fast_accum) gemm_options_ += R"(,"fast_accum":true)";
    const bool divides =
        choose("--kv-scale-rule", serving.kv_scale_rule, {"reciprocal", "divisor"}) == "divisor";
    if (divides && (kv_dtype_ == "e4m3" || kv_dtype_ == "e5m2")) kv_options_ = R"(,"scale_rule":"divisor")";
    if (kv_block_ == 0) kv_block_ = config.family().latent_attention ? 64 : 16;
  }

  std::string quantize(const Linear& linear, const Scaling& scaling) const {
    return fmt::format(R"("op":"quantize","x":{{"dtype":"{}","shape":{}}},"recipe":{}{})", dtype_,
                       input_shape(linear), scaling.recipe, scaling.scale_ub ? R"(,"scale_ub":{})" : "");
  }

  std::string gemm(const Linear& linear, const Scaling& scaling) const {
    const std::string_view layout = scaling.gemm_layout ? R"(,"layout":"gemm")" : "";
    // A checkpoint with one scale for a weight has one for each expert.
    const std::string b_block =
        linear.experts != 0 && scaling.one_weight_scale() ? R"("row","strides":[1,0])" : scaling.b_block;
    std::string text = fmt::format(
        R"("op":"gemm","a":{{"dtype":"e4m3","shape":{}}},"b":{{"dtype":"e4m3","shape":[{}{},{}]}},)"
        R"("a_scale":{{"block":{}{}}},"b_scale":{{"block":{}{}}},"out":{{"dtype":"{}"}})",
        input_shape(linear), leading(linear.heads + linear.experts), linear.n, linear.k, scaling.a_block,
        layout, b_block, layout, dtype_);
    if (linear.bias) text += fmt::format(R"(,"bias":{{"dtype":"{}"}})", dtype_);
    if (linear.experts != 0) text += R"(,"group_sizes":{"dtype":"i32"})";
    return text + gemm_options_;
  }

  std::string kv_write(const Heads& heads, const Rope& rope) const {
    return fmt::format(
        R"("op":"kv_write",{},"cos_sin":{{"dtype":"{}","shape":["P",{}]}},)"
        R"("positions":{{"dtype":"i64"}},"slots":{{"dtype":"i64"}}{})",
        config_.family().latent_attention ? latent_cache(heads, rope) : paged_caches(heads, rope), dtype_,
        rope.channels, kv_options_);
  }

 private:
  static std::string leading(i64 extent) { return extent == 0 ? "" : fmt::format("{},", extent); }
  static std::string input_shape(const Linear& linear) {
    return fmt::format(R"([{}"M",{}])", leading(linear.heads), linear.k);
  }

  float eps() const { return given(config_["rms_norm_eps"]) ? config_["rms_norm_eps"].magnitude() : 1e-6F; }

  std::string cache(const Heads& heads) const {
    return fmt::format(R"("dtype":"{}","shape":["blocks",{},{},{}])", kv_dtype_, kv_block_, heads.kv,
                       heads.dim);
  }

  static std::string rope_members(const Rope& rope) {
    std::string text = fmt::format(R"("style":"{}")", rope.adjacent_pairs ? "gptj" : "neox");
    if (!rope.sections.empty()) text += fmt::format(R"(,"sections":[{}])", fmt::join(rope.sections, ","));
    return rope.interleaved_sections ? text + R"(,"interleaved":true)" : text;
  }

  // q, k and v are views of qkv_proj's output.
  std::string paged_caches(const Heads& heads, const Rope& rope) const {
    const auto view = [&](i64 count) {
      return fmt::format(R"({{"dtype":"{}","shape":["M",{},{}],"strides":[{},{},1]}})", dtype_, count,
                         heads.dim, (heads.q + 2 * heads.kv) * heads.dim, heads.dim);
    };
    std::string text =
        fmt::format(R"("q":{0},"k":{1},"v":{1},"k_cache":{{{2},"layout":"{3}"}},)"
                    R"("v_cache":{{{2},"layout":"{3}"}},"rope":{{{4}}})",
                    view(heads.q), view(heads.kv), cache(heads), kv_layout_, rope_members(rope));
    if (const auto norm = config_.family().norm; norm != ModelFamily::Norm::none) {
      text += fmt::format(R"(,"norm":{{"eps":{},"weight":"{}"}})", eps(),
                          norm == ModelFamily::Norm::plain ? "plain" : "one_plus");
    }
    return text;
  }

  std::string latent_cache(const Heads& heads, const Rope& rope) const {
    return fmt::format(R"("k":{{"dtype":"{0}","shape":["M",1,{1}]}},"k_cache":{{{2}}},)"
                       R"("norm":{{"eps":{3},"channels":[0,{4}]}},"rope":{{{5},"channels":[{4},{1}]}})",
                       dtype_, heads.dim, cache(heads), eps(), heads.dim - rope.channels, rope_members(rope));
  }

  const Config& config_;
  std::string_view dtype_, kv_dtype_, kv_layout_;
  int kv_block_;
  std::string gemm_options_, kv_options_;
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
  if (!config.family().experts_key.empty()) left += "; the router, and the sorting of tokens by expert";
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
  std::vector<std::pair<std::string, i64>> found;
  const auto add = [&](const std::string& members, i64 rows_per_token) {
    auto same = std::ranges::find(found, members, &decltype(found)::value_type::first);
    if (same == found.end()) same = found.emplace(same, members, 0);
    same->second = std::max(same->second, rows_per_token * serving.max_tokens);
  };
  std::set<std::string> cut;
  for (const Linear& linear : layers.linears) {
    for (const Scaling& scaling : scalings) {
      add(writer.quantize(linear, scaling), linear.rows_per_token);
      add(writer.gemm(linear, scaling), linear.rows_per_token);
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

  kernels.notes.insert(kernels.notes.end(), cut.begin(), cut.end());
  for (const auto& [members, rows] : found) {
    kernels.specs.push_back(checked(fmt::format(R"({{{},"dims":{{"M":[1,{}]}}}})", members, rows)));
  }
  return kernels;
}

}  // namespace jit::tools
