#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "compiler/ops/pack4/packing.hpp"
#include "tools/kernjit/run/run.hpp"

namespace jit::tools {

// 4-bit weights that keep a product near 1. They follow from their place alone, so a reference needs no copy
// of them, and knows nothing of the packed layout.
class RandomWeights {
 public:
  // Those of one operand of a gemm or a moe, if it is packed.
  static std::optional<RandomWeights> of(const Spec& spec, std::string_view operand);

  // The outputs of pack4.
  HostTensors pack(Runtime& runtime) const;
  // Rows count through all the matrices. Float32 holds the values exactly.
  std::vector<float> row(i64 index) const;

 private:
  explicit RandomWeights(Packing packing);

  // By an index that counts through all the rows.
  static std::uint64_t sixteen_codes(i64 index);
  float scale(i64 group) const;
  int zero(i64 group) const;

  Packing packing_;
  std::vector<i64> shape_;
};

}  // namespace jit::tools
