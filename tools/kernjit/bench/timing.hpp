#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <vector>

#include "tools/kernjit/bench/gpu.hpp"

struct CUgraphExec_st;

namespace jit::tools {

// Enqueues the work being timed, on one set of operands.
using Step = std::function<void(size_t set)>;

// Steps that rotate through the sets, captured so that the host's speed does not count.
class Graph {
 public:
  Graph(const Gpu& gpu, size_t sets, const Step& step);

  // Microseconds per step, of a replay that follows an untimed one with no gap.
  double replay() const;

 private:
  Stream stream_;
  size_t steps_;
  std::shared_ptr<CUgraphExec_st> graph_;
};

struct Timing {
  double us = 0;      // The median, unless sustained.
  double spread = 0;  // From the least to the most, over the median.
};

Timing summarize(std::vector<double> samples);

// Replays each graph in turn, in alternating order, so that heat and clocks treat them alike. With an odd
// number of rounds, a clock that falls throughout would take every median from one order. After each
// replay the GPU idles for `rest` times as long.
std::vector<Timing> time_in_turn(const std::vector<Graph>& graphs, int rounds, double rest = 0);

// Runs each graph for so long, by which time the GPU is at its power limit, and times the last half.
std::vector<Timing> time_sustained(const std::vector<Graph>& graphs,
                                   std::chrono::milliseconds run = std::chrono::milliseconds(500));

Step fastest(const Gpu& gpu, size_t sets, const std::vector<Step>& steps);

// Of the copy kernel on a gigabyte.
double copy_tb_per_s(Gpu& gpu);

}  // namespace jit::tools
