#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "tools/kernjit/manifest/config.hpp"
#include "tools/kernjit/manifest/rope.hpp"
#include "tools/kernjit/manifest/serving.hpp"

namespace jit::tools {

// An [n, k] weight on one rank, or a stack of them.
struct Linear {
  // What comes right before it, if that can be fused with quantizing. A norm cannot if a 16-bit projection,
  // such as a router, also reads its result.
  enum class Input : std::uint8_t {
    other,
    norm,        // Of the hidden state plus the residual.
    first_norm,  // The same, but also the model's first, which has no residual.
    gated,       // The activation of the last linear that is gated.
  };

  std::string_view name;
  i64 n = 0, k = 0;
  bool bias = false;
  i64 heads = 0;    // Batched: a matrix for each head.
  i64 experts = 0;  // Grouped: a matrix for each expert.
  i64 rows_per_token = 1;
  // The checkpoint's matrices are sliced for the ranks, or joined, at multiples of these; 0 if they are not.
  i64 n_seam = 0, k_seam = 0;
  Input input = Input::other;
  bool gated = false;  // Its rows are gate and then up.
};

// One rank's attention. Under MLA there is one KV head, and RoPE turns its last channels.
struct Heads {
  i64 q = 0, kv = 0, dim = 0;
  i64 q_pitch = 0;  // From one head of q to the next, in qkv_proj's output.
  std::vector<Rope> ropes;
};

// The routed experts. One rank holds `here` of them, each with `width` of its hidden channels.
struct Experts {
  i64 all = 0, here = 0, chosen = 0, hidden = 0, width = 0;
  bool sliced = false;  // The ranks' results for one expert are summed.
};

struct Layers {
  Heads heads;
  std::vector<Linear> linears;
  std::optional<Experts> experts;  // They are also the last linears.
};

// One rank's share of a model, with projections fused and split as vLLM and SGLang have them.
Layers layers_of(const Config& config, const Serving& serving);

}  // namespace jit::tools
