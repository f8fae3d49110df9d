#pragma once

#include <optional>

#include "compiler/spec/reader.hpp"

// The keys of the layers that several ops can take in (templates/base/layers.hpp).
namespace jit {

// Reads "activation". Under SwiGLU `merged` holds gate and up, and the result is the extent of each.
std::optional<Extent> read_activation(SpecReader& spec, const Extent& merged, std::string_view what);

struct RmsNorm {
  float eps = 0;
  bool one_plus = false;

  // From the object "norm", whose keys the op has checked.
  static RmsNorm read(SpecReader& spec);
};

}  // namespace jit
