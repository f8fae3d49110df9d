#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace jit {

struct Counters {
  std::size_t hits = 0;  // Binaries that a cache supplied.
  std::size_t misses = 0;
  std::size_t compiles = 0;
  double compile_seconds = 0;
};

// Counts of distinct variants. A spec that could not be read counts as one that failed.
struct BatchReport {
  std::size_t kernels = 0;
  std::size_t compiled = 0;
  std::size_t cached = 0;
  std::size_t failed = 0;
  std::vector<std::string> errors;
};

}  // namespace jit
