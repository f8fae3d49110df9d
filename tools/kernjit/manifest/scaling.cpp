#include "tools/kernjit/manifest/scaling.hpp"

#include <fmt/format.h>
#include <jit/error.hpp>

#include "tools/kernjit/manifest/config.hpp"

namespace jit::tools {
namespace {

constexpr size_t kMaxGroups = 256;
constexpr const char* kAdvice = "name a recipe with --recipe to go on regardless";

Scaling whole(const char* preset, const char* block) {
  return {.preset = preset, .a_block = block, .b_block = block};
}

// Activations in groups of 1 x `columns`, weights in blocks of `rows` x `columns`.
Scaling tiled(const std::string& preset, i64 rows = 128, i64 columns = 128, bool pow2 = false) {
  return {.preset = preset,
          .a_block = std::array<i64, 2>{1, columns},
          .b_block = std::array{rows, columns},
          .pow2 = pow2,
          .gemm_layout = preset == "te_1x128",
          .block_n = rows,
          .block_k = columns};
}

Scaling read_tiled(const Node& block, bool pow2) {
  const std::vector<Node> sides = block.items(2, 2);
  Scaling scaling = tiled("vllm_group", sides[0].integer(1, 1 << 20), sides[1].integer(1, 1 << 20), pow2);
  scaling.stored_block = block;
  return scaling;
}

void require(const Node& node, std::string_view word) {
  if (!is_word(node, word)) node.fail(fmt::format("only {} is covered; {}", word, kAdvice));
}

Scaling read_fp8(const Node& node) {
  if (given(node["fmt"])) require(node["fmt"], "e4m3");
  const Node scheme = node["activation_scheme"];
  const bool is_static = given(scheme) && scheme.word({"dynamic", "static"}) == 1;
  if (!given(node["weight_block_size"])) {
    // The weights have one scale each, but vLLM gives dynamic activations one for each token.
    Scaling scaling = is_static ? whole("static", "tensor") : whole("mslk_row", "row");
    scaling.b_block = "tensor";
    return scaling;
  }
  if (is_static) require(scheme, "dynamic");
  return read_tiled(node["weight_block_size"], is_word(node["scale_fmt"], "ue8m0"));
}

// Tokens get a scale for every 128 columns, whatever the checkpoint says of them.
Scaling in_four_bits(FourBits weights, const Node& key) {
  Scaling scaling = tiled("vllm_group", 1);
  scaling.four_bits = weights;
  scaling.block_k = std::max<i64>(weights.group, 32);
  scaling.stored_block = key;
  return scaling;
}

Scaling read_int4(const Node& weights) {
  require(weights["type"], "int");
  for (const char* reordering : {"group", "dynamic"}) {
    if (is_word(weights["actorder"], reordering))
      weights["actorder"].fail(fmt::format("a group's columns must be neighbours; {}", kAdvice));
  }
  const bool grouped = weights["strategy"].word({"channel", "group"}) == 1;
  const Node key = weights[grouped ? "group_size" : "strategy"];
  const i64 group = grouped ? key.integer(1, 1 << 20) : 0;
  if (group % 32 != 0) key.fail(fmt::format("a group is a multiple of 32; {}", kAdvice));
  return in_four_bits({"int4", group, given(weights["symmetric"]) && !weights["symmetric"].flag()}, key);
}

// One of compressed-tensors' config_groups.
Scaling read_group(const Node& group) {
  const Node weights = group["weights"];
  if (weights.is_object() && weights["num_bits"].integer_or(8, 1, 64) == 4) return read_int4(weights);
  const Node inputs = group["input_activations"];
  for (const Node& side : {weights, inputs}) {
    if (!side.is_object() || side["num_bits"].integer_or(8, 1, 64) != 8) {
      side.fail(
          fmt::format("only int4 weights, and FP8 weights with FP8 activations, are covered; {}", kAdvice));
    }
    require(side["type"], "float");
  }
  const size_t strategy = weights["strategy"].word({"tensor", "channel", "block"});
  if (strategy == 2) return read_tiled(weights["block_structure"], false);
  Scaling scaling = inputs["strategy"].word({"tensor", "token"}) == 1
                        ? whole("mslk_row", "row")
                        : whole(inputs["dynamic"].flag() ? "te_current" : "static", "tensor");
  scaling.b_block = strategy == 0 ? "tensor" : "row";
  return scaling;
}

}  // namespace

Scaling named_scaling(std::string_view name) {
  const std::pair<std::string_view, Scaling> named[] = {
      {"rowwise", whole("fbgemm_row", "row")},
      {"block", tiled("vllm_group")},
      {"tensor", whole("te_current", "tensor")},
      {"static", whole("static", "tensor")},
      {"fbgemm_row", whole("fbgemm_row", "row")},
      {"mslk_row", whole("mslk_row", "row")},
      {"vllm_group", tiled("vllm_group")},
      {"deepgemm_1x128", tiled("deepgemm_1x128")},
      {"deepgemm_128x128", tiled("deepgemm_1x128")},  // The weights' half of the same pair.
      {"te_1x128", tiled("te_1x128")},
      {"te_128x128", tiled("te_1x128")},
      {"te_current", whole("te_current", "tensor")},
  };
  Words names;
  for (const auto& entry : named) names.push_back(entry.first);
  if (const auto index = find_word(name, names)) return named[*index].second;
  throw InputError(fmt::format("--recipe is \"{}\": {}", name, suggest(name, names)));
}

std::vector<Scaling> checkpoint_scalings(const Node& quantization) {
  if (!given(quantization))
    quantization.fail("name a recipe with --recipe, such as rowwise, block or tensor");
  const Node method = quantization["quant_method"];
  if (is_word(method, "fp8")) return {read_fp8(quantization)};
  if (is_word(method, "fbgemm_fp8")) {
    Scaling scaling = whole("fbgemm_row", "row");
    scaling.scale_ub = true;  // Its activation_scale_ub has a default.
    return {scaling};
  }
  if (is_word(method, "mxfp4"))
    return {in_four_bits({.format = "mxfp4", .group = 32, .experts_only = true}, method)};
  if (is_word(method, "modelopt")) {
    require(quantization["quant_algo"], "fp8");
    return {whole("static", "tensor")};
  }
  if (!is_word(method, "compressed-tensors")) {
    method.fail(
        fmt::format("fp8, fbgemm_fp8, modelopt, mxfp4 and compressed-tensors are covered; {}", kAdvice));
  }
  const Node groups = quantization["config_groups"];
  if (groups.keys().empty()) groups.fail(fmt::format("it quantizes no layer; {}", kAdvice));
  if (groups.keys().size() > kMaxGroups) groups.fail(fmt::format("expected at most {} groups", kMaxGroups));
  std::vector<Scaling> scalings;
  for (const std::string& name : groups.keys()) scalings.push_back(read_group(groups[name]));
  return scalings;
}

}  // namespace jit::tools
