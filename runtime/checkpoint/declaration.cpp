#include "runtime/checkpoint/declaration.hpp"

#include <algorithm>
#include <iterator>

#include <fmt/format.h>

#include "runtime/checkpoint/json.hpp"

namespace jit {
namespace {

constexpr size_t kMaxGroups = 256, kMaxPatterns = 1 << 20;
constexpr i64 kLargestBlock = 1 << 20;

using Groups = std::vector<Declaration::Group>;

bool is_set(const Node& node) { return given(node) && node.flag(); }

std::vector<std::string> patterns(const Node& list) {
  std::vector<std::string> result;
  if (!given(list)) return result;
  for (const Node& item : list.items(0, kMaxPatterns)) result.push_back(item.string());
  return result;
}

// hf_quant_config.json nests ModelOpt's keys.
Node unnested(const Node& node) { return node["quantization"].is_object() ? node["quantization"] : node; }

Format in_blocks(const Node& key, bool is_static) {
  const std::vector<Node> sides = key.items(2, 2);
  const std::array block = {sides[0].integer(1, kLargestBlock), sides[1].integer(1, kLargestBlock)};
  if (is_static) return {.block = block, .preset = "static", .key = key};
  return {.block = block, .preset = "vllm_group", .columns = block[1], .key = key};
}

// Tokens get a scale for every 128 columns, whatever the checkpoint says of them.
Format with_fp8_tokens(const char* codes, i64 group, const Node& key) {
  return {.codes = codes, .group = group, .preset = "vllm_group", .columns = 128, .key = key};
}

// FP8 tokens pay off only where the sums need a scale no more often than every 128 columns.
Format in_int4(i64 group, const Node& key, bool quantizes_tokens = false) {
  if (group % 32 != 0) key.fail("expected a multiple of 32");
  if (quantizes_tokens && group % 128 == 0) return with_fp8_tokens("int4", group, key);
  return {.codes = "int4", .group = group, .preset = "none", .key = key};
}

Format in_nvfp4(const char* layout, const Node& key) {
  return {.codes = "nvfp4", .group = 16, .layout = layout, .preset = "none", .key = key};
}

// Tokens stay in 16 bits. In FP8, every 32 columns of every sum would need a product of two scales.
Format in_mxfp8(const Node& key) {
  return {.block = std::array<i64, 2>{1, 32}, .scale_dtype = "torch.uint8", .preset = "none", .key = key};
}

Groups read_fp8(const Node& node) {
  if (given(node["fmt"])) node["fmt"].word({"e4m3", "e4m3fn", "float8_e4m3fn", "torch.float8_e4m3fn"});
  const Node scheme = node["activation_scheme"], block = node["weight_block_size"];
  const bool is_static = given(scheme) && scheme.word({"dynamic", "static"}) == 1;
  // With one scale for a weight, vLLM still gives dynamic activations one for each token.
  Groups groups = {{given(block) ? in_blocks(block, is_static)
                                 : Format{.block = "tensor", .preset = is_static ? "static" : "mslk_row"}}};
  // Transformers takes an absent key, though not a null, for its default.
  if (!block) groups.push_back({in_blocks(Node::parse("[128, 128]"), is_static), {}, false, true});
  for (Declaration::Group& group : groups) {
    group.format.scale_inv = true;
    group.format.pow2 = group.format.columns != 0 && is_word(node["scale_fmt"], "ue8m0");
  }
  return groups;
}

Groups read_fbgemm(const Node& node) {
  const Node bound = node["activation_scale_ub"];
  return {{{.block = "row", .preset = "fbgemm_row", .scale_ub = given(bound) ? bound.magnitude() : 1200}}};
}

// Of a whole ModelOpt checkpoint, or of one entry of its `quantized_layers`.
Format read_algorithm(const Node& node) {
  const Node key = node["quant_algo"];
  const size_t algorithm = key.word({"fp8", "mxfp8", "nvfp4", "w4a16_nvfp4"});
  if (given(node["weight_scale_encoding"])) node["weight_scale_encoding"].fail("it is not covered");
  if (algorithm == 0) return {.block = "tensor", .preset = "static"};
  if (algorithm == 1) return in_mxfp8(key);
  if (given(node["group_size"])) node["group_size"].integer(16, 16);
  return in_nvfp4("modelopt", key);
}

// A layer's first expert stands for the others, of which a config may list tens of thousands.
bool is_later_expert(std::string_view module) {
  constexpr std::string_view kExperts = ".experts.";
  const size_t at = module.find(kExperts);
  return at != std::string_view::npos && module.substr(at + kExperts.size()).find_first_of("123456789") == 0;
}

Groups read_modelopt(const Node& outer) {
  const Node node = unnested(outer), layers = node["quantized_layers"];
  if (!is_word(node["quant_algo"], "mixed_precision")) return {{read_algorithm(node)}};
  Groups groups;
  for (const std::string& module : layers.is_object() ? layers.keys() : std::vector<std::string>()) {
    if (is_later_expert(module)) continue;
    const Format format = read_algorithm(layers[module]);
    auto same = std::ranges::find_if(groups, [&](const Declaration::Group& each) {
      return each.format.codes == format.codes && each.format.block == format.block;
    });
    if (same == groups.end()) same = groups.insert(same, {format});
    same->targets.push_back(module);
  }
  if (groups.empty()) layers.fail("MIXED_PRECISION needs each quantized module's quant_algo here");
  return groups;
}

Groups read_mxfp8(const Node& node) {
  Groups groups = {{in_mxfp8(node["quant_method"])}};
  if (const Node experts = node["moe_quant_algo"]; given(experts)) {
    experts.word({"nvfp4"});
    node["moe_quant_format"].word({"nvfp4-pack-quantized"});
    groups.insert(groups.begin(), {.format = in_nvfp4("", experts), .experts_only = true});
  }
  return groups;
}

Groups read_mxfp4(const Node& node) {
  Format format = with_fp8_tokens("mxfp4", 32, node["quant_method"]);
  format.layout = "gpt_oss";
  return {{.format = format, .experts_only = true}};
}

// "weight" and "static" change only the order of calibration.
bool is_reordered(const Node& order) {
  return given(order) &&
         (order.is_string() ? order.word({"group", "dynamic", "weight", "static"}) < 2 : order.flag());
}

Format read_int4(const Node& group, const Node& storage) {
  const Node weights = group["weights"], inputs = group["input_activations"];
  weights["num_bits"].integer(4, 4);
  if (given(storage)) storage.word({"pack-quantized", "mixed-precision"});
  if (given(inputs) && !is_set(inputs["dynamic"]))
    inputs["dynamic"].fail("4-bit layers take no static scale");
  const bool grouped = weights["strategy"].word({"channel", "group"}) == 1;
  const Node key = weights[grouped ? "group_size" : "strategy"];
  Format format = in_int4(grouped ? key.integer(1, kLargestBlock) : 0, key, given(inputs));
  format.reordered = is_reordered(weights["actorder"]);
  format.zeros = given(weights["symmetric"]) && !weights["symmetric"].flag();
  const Words dtypes = {"torch.bfloat16", "torch.float16", "torch.float32"};
  if (const Node dtype = weights["scale_dtype"]; given(dtype))
    format.scale_dtype = dtypes[dtype.word(dtypes)];
  return format;
}

// NVFP4, MXFP4 and MXFP8 each fix all of these.
void expect_small_groups(const Node& weights, i64 size, std::string_view scale_dtype) {
  weights["group_size"].integer(size, size);
  if (given(weights["scale_dtype"])) weights["scale_dtype"].word({scale_dtype});
  if (given(weights["symmetric"]) && !weights["symmetric"].flag())
    weights["symmetric"].fail("only int4 weights may have zero points");
  if (is_reordered(weights["actorder"])) weights["actorder"].fail("only int4 weights may be reordered");
}

Format read_float4(const Node& weights, const Node& storage) {
  const bool is_nvfp4 = weights["strategy"].word({"group", "tensor_group"}) == 1;
  expect_small_groups(weights, is_nvfp4 ? 16 : 32, is_nvfp4 ? "torch.float8_e4m3fn" : "torch.uint8");
  if (given(storage))
    storage.word({is_nvfp4 ? "nvfp4-pack-quantized" : "mxfp4-pack-quantized", "mixed-precision"});
  return is_nvfp4 ? in_nvfp4("", weights["strategy"]) : with_fp8_tokens("mxfp4", 32, weights["group_size"]);
}

bool is_float(const Node& side, i64 bits) {
  return side.is_object() && side["num_bits"].integer_or(8, 1, 64) == bits && is_word(side["type"], "float");
}

Format read_float8(const Node& group) {
  const Node weights = group["weights"], inputs = group["input_activations"];
  if (!is_float(weights, 8)) weights.fail("only int4, FP4 and FP8 weights are covered");
  const size_t strategy = weights["strategy"].word({"tensor", "channel", "block", "group"});
  if (strategy == 3) {
    weights["scale_dtype"].word({"torch.uint8"});
    expect_small_groups(weights, 32, "torch.uint8");
    return in_mxfp8(weights["strategy"]);
  }
  const Block whole = strategy == 0 ? "tensor" : "row";
  if (!given(inputs)) {
    if (strategy != 2) return {.block = whole, .preset = "none"};
    const Node key = weights["block_structure"];
    return {.block = in_blocks(key, false).block, .preset = "none", .key = key};
  }
  if (!is_float(inputs, 8)) inputs.fail("FP8 weights take FP8 activations, or 16-bit ones");
  const bool is_static = is_word(inputs["strategy"], "tensor") && !is_set(inputs["dynamic"]);
  // As in vLLM, dynamic activations follow the weights' blocks.
  if (strategy == 2) return in_blocks(weights["block_structure"], is_static);
  const char* const presets[] = {is_static ? "static" : "te_current", "mslk_row", "vllm_group"};
  Format format = {.block = whole, .preset = presets[inputs["strategy"].word({"tensor", "token", "group"})]};
  if (format.preset == "vllm_group") format.columns = inputs["group_size"].integer(1, kLargestBlock);
  return format;
}

Format read_scheme(const Node& group, const Node& storage) {
  const Node weights = group["weights"];
  if (is_word(weights["type"], "int")) return read_int4(group, storage);
  return is_float(weights, 4) ? read_float4(weights, storage) : read_float8(group);
}

Groups read_compressed_tensors(const Node& node) {
  if (const Node transforms = node["transform_config"]; given(transforms) && !transforms.keys().empty())
    transforms.fail("transforms are not covered");
  const Node all = node["config_groups"];
  const std::vector<std::string> names = given(all) ? all.keys() : std::vector<std::string>();
  if (names.size() > kMaxGroups) all.fail(fmt::format("expected at most {} groups", kMaxGroups));
  Groups groups;
  for (const std::string& name : names) {
    const Node group = all[name];
    if (!given(group["weights"])) continue;  // It only rounds activations, as of attention.
    const Node storage = (given(group["format"]) ? group : node)["format"];
    groups.push_back({read_scheme(group, storage), patterns(group["targets"])});
  }
  if (groups.empty()) all.fail("it quantizes no layer");
  return groups;
}

// GPTQModel's `dynamic` has patterns for keys: "-:" marks unquantized modules, and "+:" or nothing others.
std::vector<std::string> dynamic_keys(const Node& node) {
  return node["dynamic"].is_object() ? node["dynamic"].keys() : std::vector<std::string>();
}

bool excludes(std::string_view key) { return key.starts_with("-:"); }

std::string pattern_of(const std::string& key) {
  return "re:" + key.substr(excludes(key) || key.starts_with("+:") ? 2 : 0);
}

// Of AWQ or GPTQ. `overrides` is an entry of `dynamic`, or `node` again.
Format read_bare(const Node& node, const Node& overrides, const std::string& layout) {
  const auto key = [&](std::string_view synonyms) {
    const Words names = split_list(synonyms);
    for (const Node& level : {overrides, node}) {
      for (const std::string_view name : names) {
        if (given(level[name])) return level[name];
      }
    }
    return node[names[0]];
  };
  key("bits, w_bit").integer(4, 4);
  if (given(key("pack_dtype"))) key("pack_dtype").word({"int32", "torch.int32"});
  for (const char* name : {"rotation", "adapter"}) {
    if (given(key(name))) key(name).fail("it is not covered");
  }
  const Node size = key("group_size, q_group_size"), sym = key("sym"), zero_point = key("zero_point");
  const i64 group = given(size) ? size.integer(-1, kLargestBlock) : 128;
  Format format = in_int4(std::max<i64>(group, 0), size);
  format.layout = layout;
  format.scale_dtype = "torch.float16";
  if (layout == "awq") {
    format.zeros = given(overrides["sym"]) ? !sym.flag() : !given(zero_point) || zero_point.flag();
  } else {
    format.zeros = given(sym) && !sym.flag();
    format.reordered = format.group != 0 && is_set(key("desc_act")) && !is_set(key("static_groups"));
  }
  return format;
}

Groups read_bare_groups(const Node& node, const std::string& layout) {
  Groups groups;
  for (const std::string& key : dynamic_keys(node)) {
    if (excludes(key)) continue;
    const Format format = read_bare(node, node["dynamic"][key], layout);
    auto same = std::ranges::find_if(groups, [&](const Declaration::Group& each) {
      const Format& other = each.format;
      return other.group == format.group && other.zeros == format.zeros &&
             other.reordered == format.reordered;
    });
    if (same == groups.end()) same = groups.insert(same, {format});
    same->targets.push_back(pattern_of(key));
    if (groups.size() > kMaxGroups)
      node["dynamic"].fail(fmt::format("expected at most {} formats", kMaxGroups));
  }
  groups.push_back({read_bare(node, node, layout)});
  if (const Node lists = node["modules_in_block_to_quantize"]; given(lists)) {
    for (const Node& list : lists.items(0, kMaxPatterns))
      std::ranges::copy(list.is_string() ? std::vector{list.string()} : patterns(list),
                        std::back_inserter(groups.back().targets));
  }
  return groups;
}

Groups read_awq(const Node& node) {
  for (const char* key : {"version", "format", "checkpoint_format"}) {
    if (given(node[key])) node[key].word({"gemm"});
  }
  if (is_word(node["backend"], "llm-awq")) node["backend"].fail(R"(only the packing "gemm" is covered)");
  return read_bare_groups(node, "awq");
}

Groups read_gptq(const Node& node) {
  if (is_set(node["is_marlin_format"])) node["is_marlin_format"].fail("Marlin's packing is not covered");
  const Node key = node[given(node["checkpoint_format"]) ? "checkpoint_format" : "format"];
  return read_bare_groups(node, given(key) && key.word({"gptq", "gptq_v2"}) == 1 ? "gptq_v2" : "gptq");
}

struct Method {
  std::string_view name;
  Groups (*read)(const Node&);
  std::string_view lists;  // The keys that may name the unquantized modules.
};

constexpr Method kMethods[] = {
    {"fp8", read_fp8, "modules_to_not_convert, ignored_layers"},
    {"fbgemm_fp8", read_fbgemm, "modules_to_not_convert"},
    {"modelopt", read_modelopt, "ignore, exclude_modules"},
    {"mxfp8", read_mxfp8, "ignored_layers, modules_to_not_convert"},
    {"mxfp4", read_mxfp4, "modules_to_not_convert"},
    {"compressed-tensors", read_compressed_tensors, "ignore"},
    {"awq", read_awq, "modules_to_not_convert"},
    {"gptq", read_gptq, "modules_to_not_convert"},
};

const Method& method_of(const Node& node) {
  Words names;
  for (const Method& method : kMethods) names.push_back(method.name);
  const auto named = [&](std::string_view name) -> const Method& {
    return kMethods[find_word(name, names).value_or(0)];
  };
  const Node key = node["quant_method"];
  if (!given(key) && given(unnested(node)["quant_algo"])) return named("modelopt");
  if (given(key) ? is_word(key, "compressed_tensors") : given(node["config_groups"]))
    return named("compressed-tensors");
  return kMethods[key.word(names)];
}

}  // namespace

Node find_declaration(const Node& config, const Node& hf_quant_config) {
  for (const char* key : {"quantization_config", "compression_config"}) {
    for (const Node& level : {config, config["text_config"]}) {
      if (!given(level) || !given(level[key])) continue;
      // The first versions of compressed-tensors nest it once more.
      return given(level[key]["quantization_config"]) ? level[key]["quantization_config"] : level[key];
    }
  }
  // With no algorithm, ModelOpt has quantized only the KV cache.
  return given(unnested(hf_quant_config)["quant_algo"]) ? hf_quant_config : config["quantization_config"];
}

Declaration read_declaration(const Node& node) {
  const Method& method = method_of(node);
  Declaration result = {.method = std::string(method.name),
                        .transposed_experts = is_set(node["kernjit_transposed_experts"])};
  // A method cannot name the preset of the activations, so kernjit saves its recipe too.
  if (const Node recipe = node["kernjit_recipe"]; given(recipe)) {
    result.groups = {{named_format(recipe.string(), recipe.place())}};
    if (given(node["weight_block_size"])) result.groups[0].format.key = node["weight_block_size"];
  } else {
    result.groups = method.read(node);
  }
  for (const std::string_view key : split_list(method.lists)) {
    const std::vector<std::string> listed = patterns(unnested(node)[key]);
    if (result.list_key.empty() || (result.unquantized.empty() && !listed.empty())) result.list_key = key;
    result.unquantized.insert(result.unquantized.end(), listed.begin(), listed.end());
  }
  for (const std::string& key : dynamic_keys(node)) {
    if (excludes(key)) result.unquantized.push_back(pattern_of(key));
  }
  return result;
}

}  // namespace jit
