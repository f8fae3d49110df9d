#include "tests/kernels/moe/reference.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include <gtest/gtest.h>

#include "tests/kernels/gemm/reference.hpp"

namespace jit::test::reference {
namespace {

using i64 = std::int64_t;
using Values = std::vector<double>;
using tools::HostTensors;

// For each choice, the index of its expert's weights, or -1.
std::vector<i64> experts_of(const HostTensors& inputs) {
  const auto count = static_cast<double>(inputs.at("w1").shape[0]);
  const Values map = inputs.contains("expert_map") ? values_of(inputs.at("expert_map")) : Values();
  std::vector<i64> experts;
  for (double id : values_of(inputs.at("ids"))) {
    if (inputs.contains("expert_map"))
      id = id >= 0 && id < static_cast<double>(map.size()) ? map[static_cast<size_t>(id)] : -1;
    experts.push_back(id >= 0 && id < count ? static_cast<i64>(id) : -1);
  }
  return experts;
}

Values through_fp8(const HostTensor& x, const Recipe& recipe, const HostTensors& inputs,
                   const char* static_scale) {
  HostTensors given = {{"x", x}};
  if (recipe.rule == "static") given["scale"] = inputs.at(static_scale);
  HostTensors cast = quantize({recipe}, given);
  cast.merge(given);
  return values_of(dequantize(cast.at("q"), cast.at("scale"), recipe.block, recipe.gemm_layout, DType::f32));
}

// A row for each choice, from row `choice / repeats` of `rows`. Those with no expert are zeros.
Values project(const Values& rows, i64 repeats, const std::vector<i64>& experts, const HostTensors& inputs,
               const std::string& name, const ScaleSpec& scale) {
  const Values weights = scaled(inputs.at(name), inputs.at(name + "_scale"), scale);
  const i64 n = inputs.at(name).shape[1], k = inputs.at(name).shape[2];
  const Values bias = inputs.contains(name + "_bias") ? values_of(inputs.at(name + "_bias")) : Values{0};
  Values result(experts.size() * n);
  for (i64 i = 0; i < std::ssize(result); ++i) {
    if (experts[i / n] < 0) continue;
    const i64 row = experts[i / n] * n + i % n;
    const auto first = rows.begin() + i / n / repeats * k;
    result[i] = std::transform_reduce(first, first + k, weights.begin() + row * k, bias[row % bias.size()]);
  }
  return result;
}

Values activate(const MoeSpec& spec, const Values& y, i64 inner, const std::vector<i64>& experts,
                const HostTensors& inputs) {
  const Values gain = spec.epilogue ? values_of(inputs.at("gain")) : Values();
  Values h(experts.size() * inner);
  for (i64 i = 0; i < std::ssize(h); ++i) {
    if (experts[i / inner] < 0) continue;
    if (spec.epilogue) {
      h[i] = std::pow(std::max(y[i], 0.0), 2) * gain[(experts[i / inner] * inner + i % inner) % gain.size()];
    } else {
      const i64 gate = i + i / inner * inner;
      h[i] = y[gate] / (1 + std::exp(-y[gate])) * y[gate + inner];
    }
  }
  return h;
}

Values scores_of(const RouteSpec& spec, Values logits) {
  const bool sigmoid = spec.scoring == "sigmoid";
  const double largest = std::ranges::max(logits);
  for (double& value : logits) value = sigmoid ? 1 / (1 + std::exp(-value)) : std::exp(value - largest);
  const double sum = sigmoid ? 1 : std::reduce(logits.begin(), logits.end());
  for (double& value : logits) value /= sum;
  return logits;
}

constexpr double kNear = 1e-6;

// The values of experts whose group is surely out become -1000. False if a near tie leaves that open.
bool close_worst_groups(const RouteSpec& spec, Values& ranked) {
  const i64 groups = spec.groups.value_or(1), kept = spec.top_groups.value_or(1),
            size = std::ssize(ranked) / groups;
  if (kept == groups) return true;
  Values ranks;
  for (i64 group = 0; group < groups; ++group) {
    Values own(ranked.begin() + group * size, ranked.begin() + (group + 1) * size);
    std::ranges::sort(own, std::greater());
    ranks.push_back(own[0] + (spec.bias ? own[1] : 0));
  }
  Values sorted = ranks;
  std::ranges::sort(sorted, std::greater());
  for (i64 expert = 0; expert < std::ssize(ranked); ++expert) {
    if (ranks[expert / size] < sorted[kept - 1]) ranked[expert] = -1000;
  }
  return sorted[kept - 1] - sorted[kept] > kNear;
}

}  // namespace

void expect_moe(const MoeSpec& spec, const Recipe& recipe, const HostTensors& inputs, const HostTensor& out) {
  const HostTensor& x = inputs.at("x");
  const i64 width = x.shape[1], top_k = inputs.at("ids").shape[1], inner = inputs.at("w2").shape[2];
  const std::vector<i64> experts = experts_of(inputs);
  const Values up =
      project(through_fp8(x, recipe, inputs, "x_scale"), top_k, experts, inputs, "w1", spec.w1_scale);
  const HostTensor h =
      tensor_of(x.dtype, {std::ssize(experts), inner}, activate(spec, up, inner, experts, inputs));
  const Values y =
      project(through_fp8(h, recipe, inputs, "h_scale"), 1, experts, inputs, "w2", spec.w2_scale);

  const Values weights = values_of(inputs.at("weights")), got = values_of(out);
  // Two roundings to 16 bits, and now and then an element of h that lands on the neighbouring code.
  const double tolerance = 0.008 + 0.25 / std::sqrt(inner);
  for (i64 token = 0; token < x.shape[0]; ++token) {
    double norm = 0, error = 0;
    for (i64 column = 0; column < width; ++column) {
      double sum = 0;
      for (i64 choice = token * top_k; choice < (token + 1) * top_k; ++choice) {
        const double term = experts[choice] < 0 ? 0 : weights[choice] * y[choice * width + column];
        sum += term;
        norm = std::hypot(norm, term);
      }
      error = std::hypot(error, got[token * width + column] - sum);
    }
    ASSERT_LE(error, tolerance * norm) << "token " << token;
  }
}

void expect_routed(const RouteSpec& spec, const HostTensors& inputs, const HostTensors& outputs) {
  const Values logits = values_of(inputs.at("logits"));
  const i64 experts = inputs.at("logits").shape[1];
  const Values bias = spec.bias ? values_of(inputs.at("bias")) : Values(experts);
  const Values ids = values_of(outputs.at("ids")), weights = values_of(outputs.at("weights"));
  for (i64 token = 0; token < inputs.at("logits").shape[0]; ++token) {
    SCOPED_TRACE(token);
    const Values scores =
        scores_of(spec, {logits.begin() + token * experts, logits.begin() + (token + 1) * experts});
    Values ranked(experts);
    std::ranges::transform(scores, bias, ranked.begin(), std::plus());
    const bool certain = close_worst_groups(spec, ranked);
    Values best = ranked;
    std::ranges::sort(best, std::greater());

    const std::vector<size_t> chosen(ids.begin() + token * spec.top_k,
                                     ids.begin() + (token + 1) * spec.top_k);
    ASSERT_EQ(std::set(chosen.begin(), chosen.end()).size(), chosen.size());
    double total = 0;
    for (const size_t expert : chosen) total += scores.at(expert);
    for (i64 j = 0; j < spec.top_k; ++j) {
      ASSERT_TRUE(!certain || std::abs(ranked[chosen[j]] - best[j]) <= kNear) << "choice " << j;
      const double weight = scores[chosen[j]] / (spec.renormalize ? total : 1) * spec.scale.value_or(1);
      ASSERT_NEAR(weights[token * spec.top_k + j], weight, 1e-5 * weight) << "choice " << j;
    }
  }
}

}  // namespace jit::test::reference
