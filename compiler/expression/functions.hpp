#pragma once

#include <string_view>

namespace jit {

// A function or an operator of the expression language.
struct Function {
  std::string_view name;  // Of its arithmetic in templates/base/functions.hpp, and as users call a function.
  int arity;
  std::string_view symbol = {};  // Of an operator.
  int precedence = 0;            // A higher one binds tighter.
};

inline constexpr int kComparison = 1, kPrefix = 4;

inline constexpr Function kFunctions[] = {
    // Symbols are tried in this order, so "<=" stands before "<".
    {"less_equal", 2, "<=", kComparison},
    {"greater_equal", 2, ">=", kComparison},
    {"less", 2, "<", kComparison},
    {"greater", 2, ">", kComparison},
    {"equal", 2, "==", kComparison},
    {"not_equal", 2, "!=", kComparison},
    {"add", 2, "+", 2},
    {"subtract", 2, "-", 2},
    {"multiply", 2, "*", 3},
    {"divide", 2, "/", 3},
    {"negate", 1, "-", kPrefix},

    {"abs", 1},
    {"min", 2},
    {"max", 2},
    {"clamp", 3},
    {"where", 3},
    {"exp", 1},
    {"log", 1},
    {"sqrt", 1},
    {"rsqrt", 1},
    {"tanh", 1},
    {"sigmoid", 1},
    {"erf", 1},
    {"relu", 1},
    {"silu", 1},
    {"gelu", 1},
    {"gelu_tanh", 1},
    {"floor", 1},
};

// What "/" becomes in Expression::divide_exactly.
inline constexpr Function kExactDivision = {"divide_exactly", 2, "/", 3};

}  // namespace jit
