#pragma once

#include <cstdint>
#include <string_view>

#include "compiler/spec/node.hpp"

namespace jit::tools {

// RMSNorm, by how it applies its weight.
enum class Norm : std::uint8_t { none, plain, one_plus };

struct AttentionKind {
  enum class Bias : std::uint8_t { as_configured, none, qkv, qkv_as_configured };
  enum class Window : std::uint8_t { none, every_layer, some_layers };

  Bias bias = Bias::as_configured;
  Norm norm = Norm::none;            // Of each head of q and k.
  std::string_view norm_key = {};    // A flag without which there is no such norm.
  std::string_view rotary_key = {};  // Of a number of channels, where no partial_rotary_factor is given.
  bool adjacent_pairs = false;       // In RoPE, as in GPT-J.
  bool bare_layers = false;          // Some layers have neither RoPE nor the norm. The rest attend in chunks.
  bool gated = false;                // Each head of q is followed by as many channels of an output gate.
  bool latent = false;               // MLA.
  bool indexer = false;              // DeepSeek's sparse attention.
  bool linear_layers = false;        // Some layers have a gated delta net in its place.
  Window window = Window::none;      // Where sliding_window applies, if it is given.
  std::string_view window_key = {};  // A flag without which it does not.
  std::string_view scale_key = {};   // Of what stands for the head size in the softmax's scale.
  bool sinks = false;
};

struct ExpertsKind {
  // The names that their number goes by. The first that a config gives counts. Empty: the model is dense.
  std::string_view count_keys = {};
  std::string_view width_key = "moe_intermediate_size";
  std::string_view shared_width_key = {};  // Of one shared expert. Empty: n_shared_experts counts them.
  std::string_view dense_keys = {};        // Those that can give some layers a plain MLP: see schedule.cpp.
  std::string_view epilogue = {};          // Empty: as hidden_act says.
  bool bias = false;
  bool weighted_input = false;  // The routing weight scales an expert's input, not its output.
  bool f32_router = false;      // Else its logits are in the activations' dtype.
};

// Configs carry these over from other families, and a model whose code does not read them is not changed.
inline constexpr std::string_view kOptionalKeys =
    "mlp_bias, n_shared_experts, scoring_func, topk_method, n_group, topk_group, norm_topk_prob, "
    "routed_scaling_factor";

// What a model family's code says and its config.json does not. Lists are written "a, b, c".
struct ModelFamily {
  std::string_view types;
  std::string_view defaults = "{}";  // For keys that a config leaves out.
  // A text_config is saved without any value that is the default. Elsewhere a size that is missing is an
  // error.
  std::string_view default_sizes = "{}";
  std::string_view fixed = "{}";  // What the code does whatever the config says, in other families' keys.
  std::string_view reads = {};    // Those of kOptionalKeys that its code looks at.
  std::string_view width_key = "intermediate_size";  // Of a plain MLP.
  std::string_view activation_key = "hidden_act";
  Norm layer_norm = Norm::plain;
  AttentionKind attention = {};
  ExpertsKind experts = {};
  std::string_view not_covered = {};  // Besides what follows from the fields above.
  std::string_view note = {};         // What a program must do for the kernels to be right.

  bool has_experts() const { return !experts.count_keys.empty(); }
  bool ignores(std::string_view key) const;
};

const ModelFamily& family_of(const Node& model_type);

}  // namespace jit::tools
