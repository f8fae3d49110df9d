#pragma once

#include <algorithm>
#include <cmath>

namespace jit::tools {

// For checks on the host, of codes that are no NaN.
inline double from_e4m3(unsigned char code) {
  const int exponent = code >> 3 & 15;
  const double size = std::ldexp((exponent == 0 ? 0 : 8) + code % 8, std::max(exponent, 1) - 10);
  return code < 128 ? size : -size;
}

}  // namespace jit::tools
