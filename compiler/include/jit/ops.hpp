#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include <jit/spec.hpp>

// Specs as C++ values, for designated initializers. Each field is the JSON key of the same name, and one
// that is left alone is left out. They convert to a Spec through the one parser, so the checks, the
// messages and the hash are those of the JSON.

namespace jit {

using Size = std::variant<std::int64_t, std::string>;  // A number, or a name bound at launch.
using Block = std::variant<std::string, std::array<std::int64_t, 2>>;

struct DimSpec {
  std::optional<std::int64_t> min = {}, max = {}, multiple_of = {};
};
using DimSpecs = std::map<std::string, DimSpec>;

struct TensorSpec {
  std::optional<DType> dtype = {};
  std::vector<Size> shape = {}, strides = {};
  std::optional<int> align = {};
};

struct ScaleSpec {
  Block block;
  std::optional<std::string> layout = {};
  std::vector<Size> strides = {};
};

struct RecipeSpec {
  std::optional<std::string> preset = {};
  std::optional<DType> format = {};
  std::optional<Block> block = {};
  std::optional<std::string> rule = {};
  std::optional<float> amax_floor = {};
  std::optional<bool> pow2 = {};
  std::optional<std::string> scale_layout = {};
};

struct QuantizeSpec {
  TensorSpec x;
  RecipeSpec recipe;
  std::optional<std::int64_t> pad_to = {}, pad_rows_to = {};
  bool transpose = false;
  std::optional<TensorSpec> scale_ub = {}, row_counts = {}, q = {}, scale = {}, q_t = {}, scale_t = {};
  DimSpecs dims = {};

  operator Spec() const;
};

struct DequantizeSpec {
  TensorSpec q;
  ScaleSpec scale;
  TensorSpec out;
  DimSpecs dims = {};

  operator Spec() const;
};

}  // namespace jit
