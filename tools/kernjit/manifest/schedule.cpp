#include "tools/kernjit/manifest/schedule.hpp"

#include <algorithm>

namespace jit::tools {
namespace {

constexpr size_t kMaxLayers = 1 << 20;

std::vector<Node> listed(const Node& node) {
  return given(node) ? node.items(0, kMaxLayers) : std::vector<Node>();
}

bool has_dense_mlp(const Config& config) {
  if (!config.family().has_experts()) return true;
  for (const std::string_view key : split_list(config.family().experts.dense_keys)) {
    const Node node = config[key];
    if (!given(node)) continue;
    // These two account for every layer, so the keys after them do not count.
    if (key == "moe_layers") return std::ssize(listed(node)) < config.size("num_hidden_layers");
    if (key == "mlp_layer_types") {
      return std::ranges::any_of(listed(node),
                                 [](const Node& type) { return type.word({"dense", "sparse"}) == 0; });
    }
    if (key == "mlp_only_layers") {
      if (!listed(node).empty()) return true;
    } else if (config.size_or(key, 0) > (key == "first_k_dense_replace" ? 0 : 1)) {
      return true;  // All but that one are the distance from one sparse layer to the next.
    }
  }
  return false;
}

struct Kinds {
  bool usual = false, other = false;
  bool starts_usual = false;
};

// From a list with an entry for each layer. Without one, the last layer of each interval is the other kind.
Kinds kinds_of(const Config& config, std::string_view list_key, std::string_view interval_key,
               bool (*is_usual)(const Node&)) {
  Kinds kinds;
  const std::vector<Node> layers = listed(config[list_key]);
  for (const Node& layer : layers) (is_usual(layer) ? kinds.usual : kinds.other) = true;
  if (!layers.empty()) {
    kinds.starts_usual = is_usual(layers.front());
    return kinds;
  }
  const i64 interval = config.size(interval_key);
  return {.usual = interval > 1,
          .other = interval <= config.size("num_hidden_layers"),
          .starts_usual = interval > 1};
}

}  // namespace

Schedule schedule_of(const Config& config) {
  Schedule schedule{.dense_mlp = has_dense_mlp(config)};
  if (config.family().attention.bare_layers) {
    // Despite the name, 1 marks a layer that has RoPE.
    const Kinds kinds = kinds_of(config, "no_rope_layers", "no_rope_layer_interval",
                                 [](const Node& layer) { return layer.integer(0, 1) == 1; });
    schedule.rotary_attention = kinds.usual;
    schedule.bare_attention = kinds.other;
  }
  if (config.family().attention.linear_layers) {
    const Kinds kinds = kinds_of(config, "layer_types", "full_attention_interval", [](const Node& layer) {
      return layer.word({"linear_attention", "full_attention"}) == 0;
    });
    schedule.linear_attention = kinds.usual;
    schedule.starts_linear = kinds.starts_usual;
    schedule.rotary_attention = kinds.other;
  }
  return schedule;
}

}  // namespace jit::tools
