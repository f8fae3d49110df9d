#include "tests/kernels/expression/reference.hpp"

#include <array>
#include <cmath>
#include <numbers>

#include <fmt/format.h>

namespace jit::test::reference {
namespace {

double smaller(double a, double b) { return std::isnan(a) || std::isnan(b) ? NAN : std::min(a, b); }
double larger(double a, double b) { return -smaller(-a, -b); }

// How far the result moves when each argument is anywhere within its error.
Estimate apply(const Operation& operation, const std::array<Estimate, 3>& in) {
  const double value = operation.value(in[0].value, in[1].value, in[2].value);
  double error = 0;
  for (int corner = 0; corner < 27; ++corner) {
    const auto at = [&](int i, int step) { return in[i].value + (corner / step % 3 - 1) * in[i].error; };
    error = larger(error, std::abs(operation.value(at(0, 1), at(1, 3), at(2, 9)) - value));
  }
  return {value, error + operation.tolerance(std::abs(value) + error)};
}

}  // namespace

double Operation::tolerance(double result) const {
  return approximate ? std::max(0x1p-10 * std::abs(result), 0x1p-14) : 0x1p-22 * std::abs(result) + 0x1p-126;
}

#define OF(result)                                                                                \
  []([[maybe_unused]] double a, [[maybe_unused]] double b, [[maybe_unused]] double c) -> double { \
    return result;                                                                                \
  }

const std::vector<Operation>& operations() {
  static const std::vector<Operation> all = {
      {"({0} + {1})", 2, OF(a + b)},
      {"({0} - {1})", 2, OF(a - b)},
      {"({0} * {1})", 2, OF(a * b)},
      {"({0} / {1})", 2, OF(a / b)},
      {"(-{0})", 1, OF(-a)},
      {"({0} < {1})", 2, OF(a < b)},
      {"({0} <= {1})", 2, OF(a <= b)},
      {"({0} > {1})", 2, OF(a > b)},
      {"({0} >= {1})", 2, OF(a >= b)},
      {"({0} == {1})", 2, OF(a == b)},
      {"({0} != {1})", 2, OF(a != b)},
      {"abs({0})", 1, OF(std::abs(a))},
      {"min({0}, {1})", 2, OF(smaller(a, b))},
      {"max({0}, {1})", 2, OF(larger(a, b))},
      {"clamp({0}, {1}, {2})", 3, OF(smaller(larger(a, b), c))},
      {"where({0}, {1}, {2})", 3, OF(a != 0 ? b : c)},
      {"relu({0})", 1, OF(larger(a, 0))},
      {"floor({0})", 1, OF(std::floor(a))},
      {"exp({0})", 1, OF(std::exp(a)), true},
      {"log({0})", 1, OF(std::log(a)), true},
      {"sqrt({0})", 1, OF(std::sqrt(a)), true},
      {"rsqrt({0})", 1, OF(1 / std::sqrt(a)), true},
      {"tanh({0})", 1, OF(std::tanh(a)), true},
      {"sigmoid({0})", 1, OF(1 / (1 + std::exp(-a))), true},
      {"erf({0})", 1, OF(std::erf(a)), true},
      {"silu({0})", 1, OF(a / (1 + std::exp(-a))), true},
      {"gelu({0})", 1, OF(a / 2 * (1 + std::erf(a / std::numbers::sqrt2))), true},
      {"gelu_tanh({0})", 1,
       OF(a / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (a + 0.044715 * a * a * a)))), true},
  };
  return all;
}

RandomExpression random_expression(std::mt19937& generator, int depth) {
  if (depth == 0) {
    const size_t name = generator() % 4;
    if (name < 3)
      return {{"pqr"[name]}, [name](const auto& variables) { return Estimate{variables[name], 0}; }};
    const double number = static_cast<double>(generator() % 24 + 1) / 8;
    return {fmt::format("{}", number), [number](const auto&) { return Estimate{number, 0}; }};
  }
  const Operation& operation = operations()[generator() % operations().size()];
  std::array<RandomExpression, 3> parts;
  for (int i = 0; i < 3; ++i) {
    const int below = i >= operation.arity ? 0 : i == 0 ? depth - 1 : static_cast<int>(generator() % depth);
    parts[i] = random_expression(generator, below);
  }
  return {fmt::format(fmt::runtime(operation.pattern), parts[0].text, parts[1].text, parts[2].text),
          [&operation, parts](const auto& variables) {
            return apply(operation, {parts[0].evaluate(variables), parts[1].evaluate(variables),
                                     parts[2].evaluate(variables)});
          }};
}

}  // namespace jit::test::reference
