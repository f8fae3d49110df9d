#pragma once

#include "compiler/spec/reader.hpp"

namespace jit {

// Its arithmetic is in templates/base/norm.hpp.
struct RmsNorm {
  float eps = 0;
  bool one_plus = false;

  // From the object "norm", whose keys the op has checked.
  static RmsNorm read(SpecReader& spec);
};

}  // namespace jit
