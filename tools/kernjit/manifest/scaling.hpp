#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <jit/ops.hpp>

#include "compiler/spec/node.hpp"

namespace jit::tools {

// Weights in 4 bits, as a checkpoint holds them.
struct FourBits {
  std::string format;
  i64 group = 0;  // With none, a whole row is one.
  bool zeros = false;
  bool experts_only = false;  // The other layers keep 16 bits.
  std::string scale_dtype;    // Of int4. With none, it is the activations'.

  std::string scales(std::string_view activations) const {
    if (format != "int4") return format == "nvfp4" ? "e4m3" : "u8";
    return scale_dtype.empty() ? std::string(activations) : scale_dtype;
  }
};

// How one linear layer is quantized: a quantize recipe, and the scales of the GEMM that follows it.
struct Scaling {
  std::string preset;
  Block a_block, b_block;
  bool pow2 = false;
  bool gemm_layout = false;
  bool scale_ub = false;
  bool exponents = false;                  // The scales of FP8 weights are e8m0 bytes.
  i64 block_n = 1, block_k = 1;            // Of the weights. A rank's slice must not cut one.
  Node stored_block;                       // The key that gives those, if the checkpoint holds such scales.
  std::optional<FourBits> four_bits = {};  // In place of b_block.

  bool quantizes_tokens() const { return preset != "none"; }
  bool one_weight_scale() const { return b_block == Block("tensor"); }
};

Scaling named_scaling(std::string_view name);

// One for each format that a checkpoint declares.
std::vector<Scaling> checkpoint_scalings(const Node& quantization);

}  // namespace jit::tools
