#pragma once

#include <map>

#include "compiler/plan/tuning.hpp"
#include "tests/random/sample.hpp"
#include "tools/kernjit/run/placed.hpp"

namespace jit::test {

// Of any op that the target can run.
Sample draw_for(Target target);

// A sample with one of the candidates for its rows.
struct Planned {
  Sample sample;
  Spec spec;
  Tuning tuning;
  Plan plan;

  explicit Planned(Target target) : Planned(target, draw_for(target)) {}
  Planned(Target target, Sample drawn, int percent_default = 20);

  // Each kernel that the plan launches, and the last one with each of its features.
  std::set<std::string> families() const;
};

// A sample's operands in memory, laid out as its spec says.
struct PlacedSample {
  HostTensors before;
  std::map<std::string, tools::PlacedTensor> tensors;
  std::vector<Argument> arguments;

  PlacedSample(const Planned& planned, int least_align, bool on_gpu);
};

}  // namespace jit::test
