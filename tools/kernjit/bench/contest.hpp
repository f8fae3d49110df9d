#pragma once

#include <span>

#include "runtime/loading/loader.hpp"
#include "tools/kernjit/bench/gpu.hpp"

namespace jit::tools {

struct Entrant {
  Candidate candidate;
  const Module* module = nullptr;
  std::string failure;
  // Plans rank differently in the two places that a model has: between small kernels, the first of which
  // writes the input, and straight after another large one. Both stay 0 on failure.
  double us_between = 0, us_chained = 0;

  double us() const { return (us_between + us_chained) / 2; }
  // By more than noise, and in neither place slower.
  bool beats(const Entrant& other) const;
};

// Plans of one spec, timed on the same operands. The first one's outputs are those that the others must give.
struct Contest {
  Spec spec;
  DimValues dims;
  std::vector<Entrant> entrants;
  bool sustained = false;
};

// On all cores. It forks, so call it before any other thread starts.
void load_entrants(const Options& options, Loader& loader, std::span<Contest> contests);
void time_entrants(Gpu& gpu, Contest& contest);

}  // namespace jit::tools
