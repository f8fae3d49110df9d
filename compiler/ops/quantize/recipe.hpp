#pragma once

#include <cstdint>

#include "compiler/spec/scales.hpp"

namespace jit {

struct Recipe {
  // As in templates/base/scale_rule.hpp. A spec calls `given` "static".
  enum class Rule : std::uint8_t { multiplier, divisor, reciprocal, given, delayed };

  ScaleGrid grid;
  Rule rule = Rule::multiplier;
  float amax_floor = 0;
  bool pow2 = false;
  bool inf_to_nan = false;
  DType format = DType::e4m3;

  // Reads the key "recipe", and records it with any preset expanded.
  static Recipe read(SpecReader& spec);

  // Under the other rules the caller brings the scaling, for the whole tensor.
  bool scales_by_amax() const { return rule != Rule::given && rule != Rule::delayed; }
  // Refuses a key that would adjust a scaling that the caller brings.
  [[noreturn]] void refuse_adjustment(const Node& key) const;

  std::string_view rule_enumerator() const;
};

}  // namespace jit
