#include "tools/kernjit/manifest/kernels.hpp"

#include <algorithm>
#include <set>

#include <fmt/format.h>
#include <jit/error.hpp>
#include <jit/spec.hpp>

#include "tools/kernjit/manifest/attention.hpp"
#include "tools/kernjit/manifest/notes.hpp"
#include "tools/kernjit/manifest/writer.hpp"

namespace jit::tools {
namespace {

using Json = Writer::Json;

std::string checked(std::string spec) {
  try {
    Spec::parse(spec);
  } catch (const InputError& error) {
    throw InputError(
        fmt::format("this model needs a kernel that is not supported: {}\n{}", error.what(), spec));
  }
  return spec;
}

// What makes a linear's tokens. If a norm cannot be fused with it, `remarks` gets the reason.
std::vector<Json> quantizes(const Writer& writer, const Linear& linear, const Scaling& scaling, bool fused,
                            std::set<std::string>& remarks) {
  std::vector<Json> plain;
  if (scaling.quantizes_tokens()) plain.push_back(writer.quantize(linear, scaling));
  if (!fused || linear.input == Linear::Input::other) return plain;
  if (linear.input == Linear::Input::gated) return {};
  std::vector<Json> specs = {writer.norm_and_quantize(linear, scaling, true)};
  try {
    Spec::parse(specs.front().dump());
  } catch (const InputError& error) {
    remarks.insert(fmt::format("the norms between layers are not fused, and not covered: {}", error.what()));
    return plain;
  }
  if (linear.input == Linear::Input::first_norm)
    specs.insert(specs.begin(), writer.norm_and_quantize(linear, scaling, false));
  return specs;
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
  const std::vector<Scaling> scalings = serving.recipe.empty() ? checkpoint_scalings(config.quantization())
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
  std::set<std::string> remarks;
  for (const Linear& linear : layers.linears) {
    for (const Scaling& scaling : scalings) {
      // These are transposed slices, across the checkpoint's groups.
      if (linear.heads != 0 && (scaling.four_bits || !scaling.quantizes_tokens())) {
        remarks.insert("not covered, since they stay in 16 bits: the batched halves of kv_b_proj");
        continue;
      }
      if (scaling.four_bits) {
        if (scaling.four_bits->experts_only && linear.experts == 0) {
          if (scalings.size() == 1)
            remarks.insert(
                "not covered, since they stay in 16 bits: the linear layers outside the routed experts");
          continue;
        }
        if (linear.k_seam == 0 && linear.k % scaling.block_k != 0)
          scaling.stored_block.fail(fmt::format("{} has K = {}, which is no multiple of {}", linear.name,
                                                linear.k, scaling.block_k));
        add(writer.pack4(linear, *scaling.four_bits), 0);
      }
      if (linear.experts == 0 || !serving.fused_moe) {
        for (const Json& spec : quantizes(writer, linear, scaling, serving.fused_layers, remarks))
          add(spec, linear.rows_per_token);
        const bool gated = serving.fused_layers && linear.gated;
        add(gated ? writer.gated_gemm(linear, scaling) : writer.gemm(linear, scaling), linear.rows_per_token);
      }
      const std::string problem = cut_block(linear, scaling);
      if (problem.empty()) continue;
      if (scaling.stored_block) {
        scaling.stored_block.fail(fmt::format(
            "with --tp {}, {}. Use fewer ranks{}, or quantize the weights again and name that --recipe",
            serving.ranks, problem, linear.experts != 0 ? " or --expert-parallel" : ""));
      }
      remarks.insert(problem + ": its weights must be quantized after they are split");
    }
    if (&linear != &layers.linears.front()) continue;
    for (const Rope& rope : layers.heads.ropes) add(writer.kv_write(layers.heads, rope), 1);
    for (const Json& keys : attention_keys(config)) add(writer.attention(layers.heads, keys), 1);
  }
  if (layers.experts && serving.fused_moe) {
    add(writer.route(*layers.experts), 1);
    for (const Scaling& scaling : scalings) {
      const bool bias = config.family().experts.bias;
      add(writer.moe(*layers.experts, scaling, bias), 1);
      // Only the first rank adds the bias of a result that is summed.
      if (bias && layers.experts->sliced) add(writer.moe(*layers.experts, scaling, false), 1);
      if (scaling.scale_ub)
        kernels.notes.emplace_back("moe has no scale_ub: the experts' scales are unbounded");
    }
  }

  kernels.notes.insert(kernels.notes.end(), remarks.begin(), remarks.end());
  for (auto& [spec, rows] : found) {
    if (rows != 0) spec["dims"]["M"] = {1, rows};
    kernels.specs.push_back(checked(spec.dump()));
  }
  return kernels;
}

}  // namespace jit::tools
