#pragma once

#include <string>

namespace jit::tools {

// What shapes a model's kernels and is not in its config. The words are as the user typed them.
struct Serving {
  int ranks = 1;
  bool expert_parallel = false;  // Each rank has some experts whole, not a slice of all.
  int max_tokens = 16384;
  std::string recipe;  // Empty: the checkpoint's.
  std::string dtype;   // Empty: the checkpoint's.
  std::string kv_dtype = "e4m3";
  std::string kv_layout = "kv_first";
  std::string kv_scale_rule = "reciprocal";
  int kv_block = 0;  // 0: 16 tokens, or 64 for MLA.
  bool constant_weights = false;
  bool fast_accum = false;
  bool fused_moe = false;     // The experts run as route and moe, not as grouped GEMMs.
  bool fused_layers = false;  // Norms run inside quantize, and gated activations inside the GEMM before them.
};

}  // namespace jit::tools
