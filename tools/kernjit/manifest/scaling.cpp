#include "tools/kernjit/manifest/scaling.hpp"

#include <fmt/format.h>
#include <jit/error.hpp>

#include "runtime/checkpoint/declaration.hpp"
#include "runtime/checkpoint/json.hpp"

namespace jit::tools {
namespace {

Block block_of_activations(const Format& format) {
  if (format.columns != 0) return std::array<i64, 2>{1, format.columns};
  return format.preset == "static" || format.preset == "te_current" ? "tensor" : "row";
}

std::string spec_name(std::string_view torch_dtype) {
  if (torch_dtype.empty()) return "";
  return torch_dtype == "torch.float32" ? "f32" : torch_dtype == "torch.float16" ? "f16" : "bf16";
}

Scaling scaling_of(const Format& format, bool experts_only) {
  Scaling scaling = {.preset = format.preset,
                     .a_block = block_of_activations(format),
                     .b_block = format.block,
                     .pow2 = format.pow2,
                     .gemm_layout = format.preset == "te_1x128",
                     .scale_ub = format.scale_ub != 0,
                     .exponents = format.scale_dtype == "torch.uint8",
                     .stored_block = format.key};
  if (const auto* sides = std::get_if<std::array<i64, 2>>(&format.block)) {
    scaling.block_n = (*sides)[0];
    scaling.block_k = (*sides)[1];
  }
  if (!format.is_fp8()) {
    if (format.reordered) {
      throw InputError(
          "the checkpoint is in activation order (desc_act or actorder), which only kernjit.transformers "
          "applies: python -m kernjit.transformers lists its kernels");
    }
    scaling.four_bits = {format.codes, format.group, format.zeros, experts_only,
                         spec_name(format.scale_dtype)};
    scaling.block_k = format.group == 0 ? 32 : format.group;
  }
  return scaling;
}

}  // namespace

Scaling named_scaling(std::string_view name) { return scaling_of(named_format(name, "--recipe"), false); }

std::vector<Scaling> checkpoint_scalings(const Node& quantization) {
  if (!given(quantization))
    quantization.fail("name a recipe with --recipe, such as rowwise, block or tensor");
  std::vector<Scaling> scalings;
  try {
    for (const Declaration::Group& group : read_declaration(quantization).groups) {
      if (!group.second_guess) scalings.push_back(scaling_of(group.format, group.experts_only));
    }
  } catch (const InputError& error) {
    throw InputError(fmt::format("{}; name a recipe with --recipe to go on regardless", error.what()));
  }
  return scalings;
}

}  // namespace jit::tools
