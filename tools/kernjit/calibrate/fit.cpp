#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <numeric>

#include <fmt/format.h>

#include "compiler/ops/gemm/cost.hpp"
#include "compiler/spec/parsed.hpp"
#include "tools/kernjit/calibrate/calibration.hpp"

// Levenberg and Marquardt's least squares, on the logarithms of the costs, which keeps them positive.
namespace jit::tools {
namespace {

constexpr size_t kCount = sizeof(GemmCosts) / sizeof(double);
constexpr int kIterations = 40;
constexpr double kNudge = 1e-3;
// An error that all plans of a product share misleads no choice, and counts only this much.
constexpr double kSharedWeight = 0.3;
constexpr double kLossWeight = 5;

using Values = std::array<double, kCount>;
using Errors = std::vector<double>;

struct Sample {
  Spec spec;
  i64 rows;
  double copy_speed;
  std::vector<GemmTile> tiles;
  std::vector<double> us, weights;

  const Gemm& op() const { return dynamic_cast<const Gemm&>(*spec.parsed().op); }
  std::vector<double> predicted(GemmCosts costs) const {
    costs.dram_per_byte *= kPlannedCopySpeed / copy_speed;
    const Gemm& gemm = op();
    const GemmProblem problem(gemm, rows);
    std::vector<double> times;
    for (const GemmTile& tile : tiles) times.push_back(TileModel(gemm, tile, costs).microseconds(problem));
    return times;
  }
};

std::vector<Sample> samples_of(const Timings& timings) {
  std::vector<Sample> samples;
  for (const auto& [product, times, copy_speed] : timings.products) {
    if (times.empty()) continue;
    Sample& sample = samples.emplace_back(Sample{product.spec(), product.m, copy_speed});
    for (const auto& [name, us] : times) {
      const auto tile = wgmma_tile_named(sample.op(), std::string_view(name).substr(name.find(' ') + 1));
      if (!tile || us <= 0)
        throw InputError(fmt::format(
            "the timings give {} us for \"{}\", which is no such plan's time: time them again", us, name));
      sample.tiles.push_back(*tile);
      sample.us.push_back(us);
    }
    // Products count alike, and within one the plans that could win count most.
    const double best = std::ranges::min(sample.us);
    for (const double us : sample.us) sample.weights.push_back(1 / (1 + kLossWeight * (us / best - 1)));
    const double total = std::reduce(sample.weights.begin(), sample.weights.end());
    for (double& weight : sample.weights) weight /= total;
  }
  if (samples.empty()) throw InputError("the timings are empty");
  return samples;
}

double dot(const Errors& a, const Errors& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

Errors log_errors(const Sample& sample, const GemmCosts& costs) {
  Errors errors = sample.predicted(costs);
  for (size_t i = 0; i < errors.size(); ++i) errors[i] = std::log(errors[i] / sample.us[i]);
  return errors;
}

Errors residuals(const std::vector<Sample>& samples, const Values& values) {
  Errors all;
  for (const Sample& sample : samples) {
    const Errors errors = log_errors(sample, std::bit_cast<GemmCosts>(values));
    const double shared = (1 - kSharedWeight) * dot(errors, sample.weights);
    for (size_t i = 0; i < errors.size(); ++i)
      all.push_back((errors[i] - shared) * std::sqrt(sample.weights[i]));
  }
  return all;
}

// Of a positive definite system, which needs no pivoting.
Values solve(std::array<Values, kCount> matrix, Values right) {
  for (size_t pivot = 0; pivot < kCount; ++pivot) {
    for (size_t row = 0; row < kCount; ++row) {
      const double factor = row == pivot ? 0 : matrix[row][pivot] / matrix[pivot][pivot];
      for (size_t column = 0; column < kCount; ++column)
        matrix[row][column] -= factor * matrix[pivot][column];
      right[row] -= factor * right[pivot];
    }
  }
  for (size_t row = 0; row < kCount; ++row) right[row] /= matrix[row][row];
  return right;
}

bool prices_busy_threads(size_t cost) {
  const size_t offset = cost * sizeof(double);
  return offset >= offsetof(GemmCosts, mxfp4_to_fp8) && offset < offsetof(GemmCosts, load_latency);
}

Values step_from(const std::vector<Sample>& samples, Values values, const Errors& errors, double damping) {
  std::array<Errors, kCount> slopes;
  for (size_t i = 0; i < kCount; ++i) {
    Values nudged = values;
    if (prices_busy_threads(i) == samples[0].op().keeps_threads_busy()) nudged[i] *= std::exp(kNudge);
    slopes[i] = residuals(samples, nudged);
    std::ranges::transform(slopes[i], errors, slopes[i].begin(),
                           [](double to, double from) { return (to - from) / kNudge; });
  }
  std::array<Values, kCount> normal{};
  Values gradient{};
  for (size_t i = 0; i < kCount; ++i) {
    for (size_t j = 0; j < kCount; ++j) normal[i][j] = dot(slopes[i], slopes[j]) + (i == j ? damping : 0);
    gradient[i] = dot(slopes[i], errors);
  }
  const Values step = solve(normal, gradient);
  for (size_t i = 0; i < kCount; ++i) values[i] *= std::exp(-step[i]);
  return values;
}

Fit judge(const std::vector<Sample>& samples, const GemmCosts& costs) {
  Fit fit{costs};
  const auto count = static_cast<double>(samples.size());
  for (const Sample& sample : samples) {
    const Errors errors = log_errors(sample, costs);
    fit.error += dot(errors, errors) / static_cast<double>(errors.size()) / count;
    const std::vector<double> predicted = sample.predicted(costs);
    const auto pick = std::ranges::min_element(predicted) - predicted.begin();
    const double loss = sample.us[pick] / std::ranges::min(sample.us) - 1;
    fit.mean_loss += loss / count;
    fit.worst_loss = std::max(fit.worst_loss, loss);
  }
  fit.error = std::sqrt(fit.error);
  return fit;
}

Values fitted(const std::vector<Sample>& samples, Values values) {
  Errors errors = residuals(samples, values);
  double damping = 0.1;
  for (int iteration = 0; iteration < kIterations; ++iteration) {
    const Values next = step_from(samples, values, errors, damping);
    Errors next_errors = residuals(samples, next);
    const bool better = dot(next_errors, next_errors) < dot(errors, errors);
    if (better) values = next, errors = std::move(next_errors);
    damping = better ? std::max(damping / 3, 1e-3) : damping * 5;
  }
  return values;
}

}  // namespace

// Products that keep the threads busy fit only the costs of that, so that a new format moves no FP8 plan.
Fit fit_costs(const Timings& timings) {
  const std::vector<Sample> samples = samples_of(timings);
  auto values = std::bit_cast<Values>(GemmCosts());
  for (const bool busy : {false, true}) {
    std::vector<Sample> some = samples;
    std::erase_if(some, [&](const Sample& sample) { return sample.op().keeps_threads_busy() != busy; });
    if (!some.empty()) values = fitted(some, values);
  }
  return judge(samples, std::bit_cast<GemmCosts>(values));
}

}  // namespace jit::tools
