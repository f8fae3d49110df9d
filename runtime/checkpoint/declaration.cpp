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
Format in_four_bits(const char* codes, i64 group, const Node& key) {
  return {.codes = codes, .group = group, .preset = "vllm_group", .columns = 128, .key = key};
}

Format in_int4(i64 group, const Node& key) {
  if (group % 32 != 0) key.fail("expected a multiple of 32");
  return in_four_bits("int4", group, key);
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

Groups read_modelopt(const Node& node) {
  unnested(node)["quant_algo"].word({"fp8"});
  return {{{.block = "tensor", .preset = "static"}}};
}

Groups read_mxfp4(const Node& node) {
  return {{.format = in_four_bits("mxfp4", 32, node["quant_method"]), .experts_only = true}};
}

Format read_int4(const Node& group, const Node& storage) {
  const Node weights = group["weights"], inputs = group["input_activations"], order = weights["actorder"];
  weights["num_bits"].integer(4, 4);
  if (given(storage)) storage.word({"pack-quantized", "mixed-precision"});
  if (given(inputs) && !is_set(inputs["dynamic"]))
    inputs["dynamic"].fail("4-bit layers take no static scale");
  const bool grouped = weights["strategy"].word({"channel", "group"}) == 1;
  const Node key = weights[grouped ? "group_size" : "strategy"];
  Format format = in_int4(grouped ? key.integer(1, kLargestBlock) : 0, key);
  // "weight" and "static" change only the order of calibration.
  format.reordered =
      given(order) &&
      (order.is_string() ? order.word({"group", "dynamic", "weight", "static"}) < 2 : order.flag());
  format.zeros = given(weights["symmetric"]) && !weights["symmetric"].flag();
  const Words dtypes = {"torch.bfloat16", "torch.float16", "torch.float32"};
  if (const Node dtype = weights["scale_dtype"]; given(dtype))
    format.scale_dtype = dtypes[dtype.word(dtypes)];
  return format;
}

Format read_float8(const Node& group) {
  const Node weights = group["weights"], inputs = group["input_activations"];
  for (const Node& side : {weights, inputs}) {
    if (!side.is_object() || side["num_bits"].integer_or(8, 1, 64) != 8 || !is_word(side["type"], "float"))
      side.fail("only int4 weights, and FP8 weights with FP8 activations, are covered");
  }
  const size_t strategy = weights["strategy"].word({"tensor", "channel", "block"});
  const bool is_static = is_word(inputs["strategy"], "tensor") && !is_set(inputs["dynamic"]);
  // As in vLLM, dynamic activations follow the weights' blocks.
  if (strategy == 2) return in_blocks(weights["block_structure"], is_static);
  const char* const presets[] = {is_static ? "static" : "te_current", "mslk_row", "vllm_group"};
  Format format = {.block = strategy == 0 ? "tensor" : "row",
                   .preset = presets[inputs["strategy"].word({"tensor", "token", "group"})]};
  if (format.preset == "vllm_group") format.columns = inputs["group_size"].integer(1, kLargestBlock);
  return format;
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
    const bool is_int = is_word(group["weights"]["type"], "int");
    groups.push_back({is_int ? read_int4(group, storage) : read_float8(group), patterns(group["targets"])});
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
