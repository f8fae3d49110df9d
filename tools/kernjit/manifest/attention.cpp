#include "tools/kernjit/manifest/attention.hpp"

#include <cmath>

#include <fmt/format.h>

#include "tools/kernjit/manifest/schedule.hpp"

namespace jit::tools {
namespace {

using Json = nlohmann::ordered_json;

// That of the heads before they were taken into the latent space, times the square of YaRN's correction.
double latent_softmax_scale(const Config& config) {
  const Node rope = config[given(config["rope_scaling"]) ? "rope_scaling" : "rope_parameters"];
  double correction = 1;
  if (given(rope) && given(rope["mscale_all_dim"]) && rope["factor"].magnitude() > 1)
    correction += 0.1 * rope["mscale_all_dim"].magnitude() * std::log(double{rope["factor"].magnitude()});
  return correction * correction /
         std::sqrt(config.size("qk_nope_head_dim") + config.size("qk_rope_head_dim"));
}

}  // namespace

std::vector<Json> attention_keys(const Config& config) {
  const AttentionKind& kind = config.family().attention;
  const Schedule schedule = schedule_of(config);
  if (kind.indexer || !(schedule.rotary_attention || schedule.bare_attention)) return {};

  Json full = Json::object();
  if (kind.latent)
    full = {{"v_channels", config.size("kv_lora_rank")}, {"softmax_scale", latent_softmax_scale(config)}};
  if (!kind.scale_key.empty())
    full["softmax_scale"] = 1 / std::sqrt(double{config[kind.scale_key].magnitude()});
  if (kind.sinks) full["sinks"] = Json::object();

  Json local = full;
  if (kind.bare_layers && schedule.rotary_attention && given(config["attention_chunk_size"])) {
    local["mask"] =
        fmt::format("floor(q_pos / {0}) == floor(kv_pos / {0})", config.size("attention_chunk_size"));
    return schedule.bare_attention ? std::vector<Json>{local, full} : std::vector<Json>(1, local);
  }
  using enum AttentionKind::Window;
  if (kind.window == none || (!kind.window_key.empty() && !config.flag(kind.window_key)) ||
      !given(config["sliding_window"]))
    return std::vector<Json>(1, full);
  local["window"] = config.size("sliding_window");
  return kind.window == some_layers ? std::vector<Json>{local, full} : std::vector<Json>(1, local);
}

}  // namespace jit::tools
