#pragma once

#include <filesystem>
#include <map>
#include <vector>

#include <jit/runtime.hpp>

#include "compiler/ops/gemm/costs.hpp"
#include "tools/kernjit/bench/products.hpp"

namespace jit::tools {

// The costs are those of an H100, whose copy kernel moves this many TB/s.
constexpr double kPlannedCopySpeed = 3.02;

struct TimedProduct {
  Product product;
  std::map<std::string, double> us;       // By plan.
  double copy_speed = kPlannedCopySpeed;  // Of the card that timed it.
};

struct Timings {
  std::string device;
  std::vector<TimedProduct> products;
  std::vector<std::string> failures;  // Of plans that did not run or were wrong, and so have no time.
};

// Products of every kind, each with the plans that the present costs rank well and some unlike those.
// It leaves out the `known` ones.
Timings time_products(const Options& options, std::uint64_t seed, const Timings& known);

struct Fit {
  GemmCosts costs;
  double error = 0;  // The root mean square of log(predicted / timed).
  // What the plan with the least cost loses against the fastest one timed, as a share.
  double mean_loss = 0, worst_loss = 0;
};

// It starts from the costs that this program was built with.
Fit fit_costs(const Timings& timings);

}  // namespace jit::tools
