#include "tools/kernjit/bench/moe_check.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <set>
#include <span>

#include <fmt/format.h>
#include <jit/error.hpp>

#include "runtime/launch/parallel.hpp"
#include "tools/kernjit/bench/e4m3.hpp"
#include "tools/kernjit/bench/random_weights.hpp"

namespace jit::tools {
namespace {

using Values = std::vector<double>;

constexpr i64 kBlock = 128;
constexpr i64 kSampledTokens = 16;
// Of one token. Where a block's amax rounds the other way, so do many of its codes. A lost expert costs 0.3.
constexpr double kMoeLimit = 0.05;
constexpr double kRouteLimit = 1e-5;

// A row of a matrix of f32, bf16 or i32.
Values read_row(const ReadOperand& read, std::string_view name, DType dtype, i64 row, i64 width) {
  const i64 size = size_of(dtype);
  const std::string bytes = read(name, row * width * size, width * size);
  Values values(width);
  for (i64 i = 0; i < width; ++i) {
    std::int32_t bits = 0;
    std::memcpy(&bits, &bytes[i * size], size);
    values[i] =
        dtype == DType::i32 ? static_cast<double>(bits) : std::bit_cast<float>(bits << (32 - 8 * size));
  }
  return values;
}

double rounded(double value, int mantissa_bits, int least_exponent) {
  const int last_place = std::max(std::ilogb(value), least_exponent) - mantissa_bits;
  return std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place);
}

double as_bf16(double value) { return rounded(value, 7, -126); }
double sigmoid(double value) { return 1 / (1 + std::exp(-value)); }

// What vllm_group's codes and scales stand for. It divides in float32, which decides the many ties.
Values quantized(Values row) {
  for (auto first = row.begin(); first != row.end(); first += kBlock) {
    const std::span<double> block(first, kBlock);
    double amax = 1e-10;
    for (const double value : block) amax = std::max(amax, std::abs(value));
    const float scale = static_cast<float>(amax) / 448;
    for (double& value : block) value = rounded(static_cast<float>(value) / scale, 3, -6) * scale;
  }
  return row;
}

// One expert's w1 or w2.
class Matrix {
 public:
  Matrix(const ReadOperand& read, const std::string& name, i64 expert, i64 rows, i64 depth)
      : codes_(read(name, expert * rows * depth, rows * depth)),
        scales_(read_row(read, name + "_scale", DType::f32, expert, rows / kBlock * depth / kBlock)) {
    for (int code = 0; code < 256; ++code) e4m3_[code] = from_e4m3(code);
  }

  Values times(const Values& vector) const {
    const size_t depth = vector.size();
    Values result(codes_.size() / depth);
    parallel_for(result.size() / kBlock, usable_cores(), [&](size_t band) {
      for (size_t row = band * kBlock; row < (band + 1) * kBlock; ++row) {
        for (size_t first = 0; first < depth; first += kBlock) {
          double sum = 0;
          for (size_t k = first; k < first + kBlock; ++k)
            sum += e4m3_[static_cast<unsigned char>(codes_[row * depth + k])] * vector[k];
          result[row] += sum * scales_[(band * depth + first) / kBlock];
        }
      }
    });
    return result;
  }

 private:
  std::string codes_;
  Values scales_;
  std::array<double, 256> e4m3_{};
};

using Multiply = std::function<Values(const Values&)>;

Multiply by_expert(const Spec& spec, const ReadOperand& read, const std::string& name, i64 expert, i64 rows,
                   i64 depth) {
  const auto packed = RandomWeights::of(spec, name);
  if (!packed) return std::bind_front(&Matrix::times, Matrix(read, name, expert, rows, depth));
  return [=, weights = *packed](const Values& vector) {
    Values result(rows);
    parallel_for(rows, usable_cores(), [&](size_t row) {
      const std::vector<float> values = weights.row(expert * rows + static_cast<i64>(row));
      result[row] = std::inner_product(vector.begin(), vector.end(), values.begin(), 0.0);
    });
    return result;
  };
}

// Holds each token to the limit, so that many right ones cannot hide a wrong one.
class Errors {
 public:
  explicit Errors(double limit) : limit_(limit) {}

  void add(i64 token, const Values& got, const Values& want) {
    double error = 0;
    double norm = 0;
    for (size_t i = 0; i < want.size(); ++i) {
      error += (got[i] - want[i]) * (got[i] - want[i]);
      norm += want[i] * want[i];
    }
    error_ += error;
    norm_ += norm;
    if (error <= limit_ * limit_ * norm) return;
    throw Error(fmt::format("wrong output: the error of token {} is {:.2e} in norm (limit {:.2e})", token,
                            std::sqrt(error / norm), limit_));
  }

  double total() const { return std::sqrt(error_ / norm_); }

 private:
  double limit_, error_ = 0, norm_ = 0;
};

Values descending(Values values) {
  std::ranges::sort(values, std::greater());
  return values;
}

Values scores_of(const RouteSpec& spec, Values logits) {
  const bool softmax = spec.scoring != "sigmoid";
  for (double& value : logits) value = softmax ? std::exp(value) : sigmoid(value);
  const double sum = softmax ? std::reduce(logits.begin(), logits.end()) : 1;
  for (double& value : logits) value /= sum;
  return logits;
}

// What experts are ranked by: minus infinity outside the best groups.
Values merits_of(const RouteSpec& spec, Values merits, const Values& bias) {
  std::ranges::transform(merits, bias, merits.begin(), std::plus());
  const i64 size = std::ssize(merits) / spec.groups.value_or(1);
  Values groups;
  for (auto first = merits.begin(); first != merits.end(); first += size) {
    const Values best = descending({first, first + size});
    groups.push_back(best[0] + (spec.bias ? best[1] : 0));
  }
  const double least = descending(groups)[spec.top_groups.value_or(1) - 1];
  for (size_t expert = 0; expert < merits.size(); ++expert) {
    if (groups[expert / size] < least) merits[expert] = -HUGE_VAL;
  }
  return merits;
}

}  // namespace

MoeSpec MoeLayer::spec(i64 tokens) const {
  const ScaleSpec blocks{std::array{kBlock, kBlock}};
  const std::vector<Size> up = {experts, 2 * inner, hidden}, down = {experts, hidden, inner};
  MoeSpec spec{.x = {DType::bf16, {"M", hidden}},
               .recipe = {"vllm_group"},
               .ids = {DType::i32, {"M", top_k}},
               .dims = {{"M", {tokens, tokens}}}};
  if (mxfp4) {
    spec.w1_packing = {"mxfp4", kPackingVersion, up};
    spec.w2_packing = {"mxfp4", kPackingVersion, down};
  } else {
    spec.w1 = {DType::e4m3, up};
    spec.w2 = {DType::e4m3, down};
    spec.w1_scale = spec.w2_scale = blocks;
  }
  return spec;
}

double check_moe(const MoeLayer& layer, i64 tokens, const ReadOperand& read) {
  std::map<i64, Values> wanted;
  std::map<i64, std::vector<std::pair<i64, double>>> choosers;  // By expert, so that each is read once.
  const i64 samples = std::min(tokens, kSampledTokens);
  for (i64 sample = 0; sample < samples; ++sample) {
    const i64 token = sample * (tokens - 1) / std::max<i64>(samples - 1, 1);
    const Values ids = read_row(read, "ids", DType::i32, token, layer.top_k);
    const Values weights = read_row(read, "weights", DType::f32, token, layer.top_k);
    for (i64 j = 0; j < layer.top_k; ++j) choosers[std::llround(ids[j])].emplace_back(token, weights[j]);
    wanted[token].resize(layer.hidden);
  }
  const Spec spec = layer.spec(tokens);
  for (const auto& [expert, choices] : choosers) {
    const Multiply w1 = by_expert(spec, read, "w1", expert, 2 * layer.inner, layer.hidden);
    const Multiply w2 = by_expert(spec, read, "w2", expert, layer.hidden, layer.inner);
    for (const auto& [token, weight] : choices) {
      Values h = w1(quantized(read_row(read, "x", DType::bf16, token, layer.hidden)));
      for (i64 i = 0; i < layer.inner; ++i) h[i] = as_bf16(h[i] * sigmoid(h[i]) * h[layer.inner + i]);
      h.resize(layer.inner);
      const Values y = w2(quantized(h));
      for (size_t i = 0; double& sum : wanted[token]) sum += weight * as_bf16(y[i++]);
    }
  }
  Errors errors(kMoeLimit);
  for (const auto& [token, want] : wanted)
    errors.add(token, read_row(read, "out", DType::bf16, token, layer.hidden), want);
  return errors.total();
}

double check_route(const RouteSpec& spec, i64 tokens, const ReadOperand& read) {
  const i64 experts = std::get<i64>(spec.logits.shape[1]);
  const Values bias = spec.bias ? read_row(read, "bias", DType::f32, 0, experts) : Values(experts);
  Errors errors(kRouteLimit);
  for (i64 token = 0; token < tokens; ++token) {
    const Values scores =
        scores_of(spec, read_row(read, "logits", spec.logits.dtype.value(), token, experts));
    const Values merits = merits_of(spec, scores, bias);
    const Values best = descending(merits);
    std::set<size_t> seen;
    Values want;
    // By merit and not by index, since float32 may order a near tie the other way.
    for (const double id : read_row(read, "ids", DType::i32, token, spec.top_k)) {
      const size_t expert = std::llround(id);
      if (expert >= merits.size() || !seen.insert(expert).second ||
          std::abs(merits[expert] - best[want.size()]) > kRouteLimit)
        throw Error(fmt::format("wrong output: choice {} of token {} is {}", want.size(), token, id));
      want.push_back(scores[expert]);
    }
    const double sum = spec.renormalize ? std::reduce(want.begin(), want.end()) : 1;
    for (double& weight : want) weight *= spec.scale.value_or(1) / sum;
    errors.add(token, read_row(read, "weights", DType::f32, token, spec.top_k), want);
  }
  return errors.total();
}

}  // namespace jit::tools
