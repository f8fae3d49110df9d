#pragma once

#include <functional>
#include <string>
#include <string_view>

#include <jit/ops.hpp>

#include "compiler/spec/extent.hpp"

// Float64 references on the host. A check returns the relative error in norm, or throws an Error.
namespace jit::tools {

// Part of a dense operand, wherever it lives.
using ReadOperand = std::function<std::string(std::string_view name, i64 offset, i64 bytes)>;

// With bf16 tokens, SwiGLU, vllm_group and weights in blocks of 128 by 128, which divide both widths.
struct MoeLayer {
  i64 experts, hidden, inner, top_k;
  bool mxfp4 = false;  // The weights are then those of RandomWeights.

  // With M named, and bounded to the one value.
  MoeSpec spec(i64 tokens) const;
};

// Of up to 16 tokens, spread from the first to the last.
double check_moe(const MoeLayer& layer, i64 tokens, const ReadOperand& read);

// Of every token. The logits are bf16 or f32, and a bias is f32.
double check_route(const RouteSpec& spec, i64 tokens, const ReadOperand& read);

}  // namespace jit::tools
