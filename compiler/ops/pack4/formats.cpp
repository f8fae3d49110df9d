#include "compiler/ops/pack4/formats.hpp"

#include "compiler/ops/gemm/costs.hpp"

namespace jit {

std::span<const PackedFormat> packed_formats() {
  using enum DType;
  static const PackedFormat formats[] = {
      {.name = "mxfp4",
       .group = 32,
       .scale_dtypes = {u8},
       .to_fp8 = Widening{6, 8, &GemmCosts::mxfp4_to_fp8},
       .to_16_bits = {20, 2, &GemmCosts::mxfp4_to_16_bits},
       .folds_into = {e4m3, bf16}},
      {.name = "int4",
       .scale_dtypes = {bf16, f16, f32},
       .may_have_zeros = true,
       .to_fp8 = Widening{6, 8, &GemmCosts::int4_to_fp8},
       .to_16_bits = {20, 2, &GemmCosts::int4_to_16_bits}},
      {.name = "nvfp4",
       .group = 16,
       .scale_dtypes = {e4m3},
       .has_tensor_scale = true,
       .to_16_bits = {14, 2, &GemmCosts::nvfp4_to_16_bits},
       .folds_into = {bf16, f16}},
  };
  return formats;
}

}  // namespace jit
