#pragma once

#include <string>
#include <string_view>
#include <vector>

#include <jit/ops.hpp>

#include "compiler/spec/node.hpp"

namespace jit {

// How a checkpoint holds one matrix, and how the activations that meet it are quantized.
struct Format {
  std::string codes = "e4m3";  // Or "int4", "mxfp4" or "nvfp4".
  Block block = "row";         // What shares a scale of FP8 codes.
  i64 group = 0;               // The 4-bit codes that share a scale. With none, a whole row does.
  bool zeros = false;          // int4 codes have zero points.
  std::string scale_dtype;     // PyTorch's name for that of int4 or MXFP8 scales, if the config gives it.
  // Of 4-bit codes: "awq", "gptq", "gptq_v2", "gpt_oss" or "modelopt". With none, it is compressed-tensors'.
  std::string layout;
  bool reordered = false;  // The columns of an int4 group are not neighbours, and a tensor names them.
  bool scale_inv = false;  // Its tool says weight_scale_inv and activation_scale.

  std::string preset;  // Of the activations. With "none" they stay in 16 bits.
  i64 columns = 0;     // Of a token that share a scale, if the preset has blocks.
  bool pow2 = false;
  float scale_ub = 0;

  Node key;  // The one that sets the block or the group.

  bool is_fp8() const { return codes == "e4m3"; }
};

// The format that a recipe gives 16-bit weights. `what` is the caller's word for the name, for the error.
Format named_format(std::string_view name, std::string_view what);

// One of the tensors of a matrix. The first name, dtype and shape are the usual ones.
struct StoredTensor {
  // "codes", "scale", "zeros", "order" (each column's group), "factor" or "divisor" (of a whole matrix), or
  // "input_scale". A "blank" one may be absent, and must hold only zeros.
  std::string_view role;
  std::vector<std::string> names;  // Within its module.
  Words dtypes;                    // PyTorch's names.
  std::vector<std::vector<i64>> shapes;
};

// The tensors that stand for a module's parameter `matrix`, whose shape is [..., N, K].
std::vector<StoredTensor> stored_tensors(const Format& format, const std::string& matrix,
                                         const std::vector<i64>& shape);

// The names that AWQ and GPTQ have for the tensors of a module's `weight`, with that of the codes first.
Words bare_tensors();

// The names, within a module, of tensors that no product depends on unless its format lists them.
Words harmless_tensors();

}  // namespace jit
