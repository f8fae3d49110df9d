#pragma once

#include <functional>
#include <random>
#include <string>
#include <vector>

// The expression language in float64. Nothing here comes from templates/ or compiler/.
namespace jit::test::reference {

struct Operation {
  std::string pattern;  // Such as "({0} + {1})".
  int arity;
  double (*value)(double, double, double);
  bool approximate = false;

  // The most that a kernel may be off by.
  double tolerance(double result) const;
};

const std::vector<Operation>& operations();

struct Estimate {
  double value, error;
};

// Over the names p, q and r.
struct RandomExpression {
  std::string text;
  std::function<Estimate(const std::vector<double>& variables)> evaluate;
};

RandomExpression random_expression(std::mt19937& generator, int depth);

}  // namespace jit::test::reference
