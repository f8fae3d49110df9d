#include "tools/kernjit/manifest/rope.hpp"

#include <algorithm>

#include <fmt/format.h>

namespace jit::tools {
namespace {

constexpr size_t kMaxLayerTypes = 64;

// These differ only in the table. Any other may turn other channels.
const Words kTypes = {"default", "linear", "dynamic", "ntk",      "yarn",
                      "llama3",  "su",     "mrope",   "longrope", "deepseek_yarn"};

Rope read_rope(const Config& config, const std::vector<Node>& settings, i64 channels) {
  const auto setting = [&](std::string_view key) {
    const auto found = std::ranges::find_if(settings, [&](const Node& level) { return given(level[key]); });
    return found == settings.end() || config.is_fixed(key) ? config[key] : (*found)[key];
  };
  for (const Node& level : settings) {
    if (const Node type = level[given(level["rope_type"]) ? "rope_type" : "type"]; given(type))
      type.word(kTypes);
  }

  const AttentionKind& attention = config.family().attention;
  const bool latent = attention.latent;
  const Node part = setting("partial_rotary_factor");
  const float factor = given(part) ? part.magnitude() : 1;
  if (factor > 1) part.fail("expected at most 1");
  if (latent && factor != 1) part.fail("expected 1, since latent attention turns all of qk_rope_head_dim");
  Rope rope{.channels = static_cast<i64>(static_cast<float>(channels) * factor)};
  if (!given(part) && !attention.rotary_key.empty() && given(config[attention.rotary_key])) {
    const Node count = config[attention.rotary_key];
    rope.channels = count.integer(1, channels);
    if (rope.channels % 2 != 0) count.fail("expected an even number");
  }
  if (rope.channels == 0 || rope.channels % 2 != 0) {
    (factor != 1 ? part : config[latent ? "qk_rope_head_dim" : "head_dim"])
        .fail(fmt::format("RoPE cannot pair {} channels", rope.channels));
  }
  const Node adjacent = setting("rope_interleave");
  rope.adjacent_pairs = latent ? !given(adjacent) || adjacent.flag() : attention.adjacent_pairs;

  const Node sections = setting("mrope_section");
  if (!given(sections)) return rope;
  for (const Node& count : sections.items(3, 3)) rope.sections.push_back(count.integer(0, rope.channels));
  if (2 * (rope.sections[0] + rope.sections[1] + rope.sections[2]) != rope.channels)
    sections.fail(fmt::format("they must add up to {}, half the rotated channels", rope.channels / 2));
  rope.interleaved_sections = given(setting("mrope_interleaved")) && setting("mrope_interleaved").flag();
  return rope;
}

}  // namespace

// Transformers 5 writes rope_parameters, either flat or by type of layer. Before that there were
// rope_scaling, which still takes precedence, and keys at the top, which still serve as defaults.
std::vector<Rope> ropes_of(const Config& config, i64 channels) {
  std::vector<Node> common;
  std::vector<Node> by_layer;
  for (const char* name : {"rope_scaling", "rope_parameters"}) {
    const Node settings = config[name];
    if (!given(settings)) continue;
    if (settings.keys().size() > kMaxLayerTypes)
      settings.fail(fmt::format("expected at most {} keys", kMaxLayerTypes));
    common.push_back(settings);
    for (const std::string& key : settings.keys()) {
      if (settings[key].is_object()) by_layer.push_back(settings[key]);
    }
  }
  if (by_layer.empty()) return {read_rope(config, common, channels)};
  std::vector<Rope> ropes;
  for (const Node& layer : by_layer) {
    std::vector<Node> settings = {layer};
    settings.insert(settings.end(), common.begin(), common.end());
    ropes.push_back(read_rope(config, settings, channels));
  }
  return ropes;
}

}  // namespace jit::tools
