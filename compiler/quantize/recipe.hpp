#pragma once

#include <cstdint>

#include "compiler/spec/scales.hpp"

namespace jit {

struct Recipe {
  // As in templates/common/scale_rule.hpp. A spec calls the last "static".
  enum class Rule : std::uint8_t { multiplier, divisor, reciprocal, given };

  ScaleGrid grid;
  Rule rule = Rule::multiplier;
  float amax_floor = 0;
  bool pow2 = false;
  DType format = DType::e4m3;

  // Reads the key "recipe", and records it with any preset expanded.
  static Recipe read(SpecReader& spec);

  std::string_view rule_enumerator() const;
};

}  // namespace jit
