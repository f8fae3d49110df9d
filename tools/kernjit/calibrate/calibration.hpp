#pragma once

#include <filesystem>
#include <map>
#include <vector>

#include <jit/runtime.hpp>

#include "compiler/ops/gemm/costs.hpp"
#include "tools/kernjit/bench/products.hpp"

namespace jit::tools {

struct TimedProduct {
  Product product;
  std::map<std::string, double> us;  // By plan.
};

struct Timings {
  std::string device;
  std::vector<TimedProduct> products;
  std::vector<std::string> failures;  // Of plans that did not run or were wrong, and so have no time.
};

// Products of every kind, each with the plans that the present costs rank well and some unlike those.
Timings time_products(const Options& options, std::uint64_t seed);

struct Fit {
  GemmCosts costs;
  double error = 0;  // The root mean square of log(predicted / timed).
  // What the plan with the least cost loses against the fastest one timed, as a share.
  double mean_loss = 0, worst_loss = 0;
};

// It starts from the costs that this program was built with.
Fit fit_costs(const Timings& timings);

}  // namespace jit::tools
