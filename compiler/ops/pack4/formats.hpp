#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "compiler/spec/reader.hpp"

namespace jit {

struct GemmCosts;

// What it takes a warpgroup to widen its weights in registers, for the tensor cores.
struct Widening {
  int registers = 0, registers_per_mma_tile = 0;
  double GemmCosts::* time = nullptr;
};

// A format of 4-bit weights, as the host sees it. Its template of the same name is in
// templates/pack4/formats.hpp.
struct PackedFormat {
  std::string_view name;
  int group = 0;  // With 0, any multiple of 32.
  DTypes scale_dtypes;
  bool may_have_zeros = false;
  bool has_tensor_scale = false;
  std::optional<Widening> to_fp8;  // Without it, tokens must have 16 bits.
  Widening to_16_bits;
  // The types that hold each code times its scale. With others, sums are promoted after each group, unless
  // the scales are of the tokens' own type.
  DTypes folds_into;
};

std::span<const PackedFormat> packed_formats();

}  // namespace jit
