#include "tools/kernjit/manifest/layers.hpp"

#include <numeric>
#include <utility>

#include <fmt/format.h>

#include "tools/kernjit/manifest/schedule.hpp"

namespace jit::tools {
namespace {

using Input = Linear::Input;

class Splitter {
 public:
  Splitter(const Config& config, const Serving& serving) : config_(config), serving_(serving) {}

  Layers split() && {
    const Schedule schedule = schedule_of(config_);
    if (family_.attention.latent) {
      latent_attention();
    } else if (schedule.rotary_attention || schedule.bare_attention) {
      attention(schedule);
    }
    if (schedule.linear_attention) linear_attention();
    if (schedule.dense_mlp) mlp("mlp", share(family_.width_key), config_.flag("mlp_bias"), Input::norm);
    if (family_.has_experts()) {
      shared_experts();
      experts();
    }
    return std::move(layers_);
  }

 private:
  i64 share(std::string_view key, i64 times = 1) const {
    const i64 whole = config_.size(key) * times;
    if (whole % serving_.ranks != 0)
      config_[key].fail(fmt::format("--tp {} does not divide it", serving_.ranks));
    return whole / serving_.ranks;
  }

  // With fewer KV heads than ranks, several ranks keep a copy of one.
  i64 kv_heads() const {
    const char* key = "num_key_value_heads";
    const i64 queries = config_.size("num_attention_heads");
    const bool fits = given(config_[key]) && queries % config_.size(key) == 0;
    if (!fits && given(config_[key]) && !config_.is_default(key))
      config_[key].fail(fmt::format("it must divide num_attention_heads, {}", queries));
    if (!fits) key = "num_attention_heads";
    return serving_.ranks % config_.size(key) == 0 ? 1 : share(key);
  }

  void add(const Linear& linear) { layers_.linears.push_back(linear); }
  i64 if_sliced(i64 extent) const { return serving_.ranks > 1 ? extent : 0; }

  // The ranks' results are summed, so only the first adds the bias.
  void add_summed(Linear linear, bool sliced) {
    linear.n = hidden_;
    linear.k_seam = sliced ? linear.k : 0;
    add(linear);
    if (std::exchange(linear.bias, false) && sliced) add(linear);
  }
  void add_summed(const Linear& linear) { add_summed(linear, serving_.ranks > 1); }

  void attention(const Schedule& schedule) {
    using Bias = AttentionKind::Bias;
    Heads& heads = layers_.heads = {.q = share("num_attention_heads"), .kv = kv_heads()};
    heads.dim =
        given(config_["head_dim"]) ? config_.size("head_dim") : hidden_ / config_.size("num_attention_heads");
    heads.q_pitch = family_.attention.gated ? 2 * heads.dim : heads.dim;
    if (schedule.rotary_attention) heads.ropes = ropes_of(config_, heads.dim);
    if (schedule.bare_attention) heads.ropes.emplace_back();
    const Bias kind = family_.attention.bias;
    const bool bias = kind == Bias::qkv || (kind != Bias::none && config_.flag("attention_bias"));
    add({.name = "qkv_proj",
         .n = heads.q * heads.q_pitch + 2 * heads.kv * heads.dim,
         .k = hidden_,
         .bias = bias,
         .n_seam = std::gcd(heads.q * heads.q_pitch, heads.kv * heads.dim),
         .input = schedule.starts_linear ? Input::norm : Input::first_norm});
    add_summed({.name = "o_proj", .k = heads.q * heads.dim, .bias = bias && kind == Bias::as_configured});
  }

  void linear_attention() {
    const i64 keys = share("linear_num_key_heads") * config_.size("linear_key_head_dim");
    const i64 values = share("linear_num_value_heads") * config_.size("linear_value_head_dim");
    add({.name = "in_proj_qkvz", .n = 2 * (keys + values), .k = hidden_, .n_seam = std::gcd(keys, values)});
    add_summed({.name = "out_proj", .k = values});
  }

  // Whole on every rank.
  void indexer() {
    const i64 dim = config_.size("index_head_dim");
    add({.name = "indexer.wq_b", .n = config_.size("index_n_heads") * dim, .k = config_.size("q_lora_rank")});
    add({.name = "indexer.wk", .n = dim, .k = hidden_});
  }

  void latent_attention() {
    const i64 heads = share("num_attention_heads");
    const i64 q_rank = config_.size_or("q_lora_rank", 0);
    const i64 kv_rank = config_.size("kv_lora_rank");
    const i64 plain = config_.size("qk_nope_head_dim");
    const i64 rotary = config_.size("qk_rope_head_dim");
    const i64 value = config_.size("v_head_dim");
    const bool bias = config_.flag("attention_bias");  // Of the projections from and to the hidden state.
    layers_.heads = {.q = heads, .kv = 1, .dim = kv_rank + rotary, .ropes = ropes_of(config_, rotary)};

    // Whole on every rank.
    add({.name = "qkv_a_proj",
         .n = q_rank + kv_rank + rotary,
         .k = hidden_,
         .bias = bias,
         .n_seam = q_rank,
         .input = family_.attention.indexer ? Input::other : Input::first_norm});
    const i64 queries = heads * (plain + rotary);
    add({.name = "q_b_proj",
         .n = queries,
         .k = q_rank != 0 ? q_rank : hidden_,
         .n_seam = if_sliced(queries),
         .input = q_rank != 0 ? Input::other : Input::first_norm});
    if (family_.attention.indexer) indexer();
    const i64 expanded = heads * (plain + value);
    add({.name = "kv_b_proj", .n = expanded, .k = kv_rank, .n_seam = if_sliced(expanded)});
    // Decoding attends in the latent space: kv_b_proj's halves take q there and the result back.
    add({.name = "kv_b_proj", .n = kv_rank, .k = plain, .heads = heads});
    add({.name = "kv_b_proj", .n = value, .k = kv_rank, .heads = heads});
    add_summed({.name = "o_proj", .k = heads * value, .bias = bias});
  }

  void mlp(std::string_view name, i64 width, bool bias = false, Input input = Input::other) {
    add({.name = name,
         .n = 2 * width,
         .k = hidden_,
         .bias = bias,
         .n_seam = width,
         .input = input,
         .gated = true});
    add_summed({.name = name, .k = width, .bias = bias, .input = Input::gated});
  }

  void shared_experts() {
    const ExpertsKind& kind = family_.experts;
    if (!kind.shared_width_key.empty()) {
      mlp("shared_experts", share(kind.shared_width_key));
    } else if (const i64 count = config_.size_or("n_shared_experts", 0); count != 0) {
      mlp("shared_experts", share(kind.width_key, count));
    }
  }

  void experts() {
    const ExpertsKind& kind = family_.experts;
    const std::string_view key = config_.one_of(kind.count_keys);
    const i64 count = serving_.expert_parallel ? share(key) : config_.size(key);
    const i64 width = serving_.expert_parallel ? config_.size(kind.width_key) : share(kind.width_key);
    const i64 chosen = config_["num_experts_per_tok"].integer(1, config_.size(key));
    const bool sliced = !serving_.expert_parallel && serving_.ranks > 1;
    layers_.experts = {.all = config_.size(key),
                       .here = count,
                       .chosen = chosen,
                       .hidden = hidden_,
                       .width = width,
                       .sliced = sliced};
    add({.name = "experts",
         .n = 2 * width,
         .k = hidden_,
         .bias = kind.bias,
         .experts = count,
         .rows_per_token = chosen,
         .n_seam = width,
         .gated = true});
    add_summed({.name = "experts",
                .k = width,
                .bias = kind.bias,
                .experts = count,
                .rows_per_token = chosen,
                .input = Input::gated},
               sliced);
  }

  const Config& config_;
  const Serving& serving_;
  const ModelFamily& family_ = config_.family();
  const i64 hidden_ = config_.size("hidden_size");
  Layers layers_;
};

}  // namespace

Layers layers_of(const Config& config, const Serving& serving) { return Splitter(config, serving).split(); }

}  // namespace jit::tools
