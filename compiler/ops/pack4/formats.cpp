#include "compiler/ops/pack4/formats.hpp"

namespace jit {

std::span<const PackedFormat> packed_formats() {
  using enum DType;
  static const PackedFormat formats[] = {
      {.name = "mxfp4", .group = 32, .scale_dtypes = {u8}, .to_fp8 = {14, 20, 1}, .folds_into_fp8 = true},
      {.name = "int4", .scale_dtypes = {bf16, f16, f32}, .may_have_zeros = true, .to_fp8 = {14, 20, 1}},
  };
  return formats;
}

}  // namespace jit
