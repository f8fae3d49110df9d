#include "compiler/expression/length.hpp"

#include <algorithm>
#include <utility>

namespace jit {
namespace {

constexpr int kMostInlined = 32;  // Instructions. gpt-oss's clamped SwiGLU has 14.

// Roughly, for the functions that take more than one.
constexpr std::pair<std::string_view, int> kInstructions[] = {
    {"divide", 4}, {"clamp", 2},     {"where", 2},         {"exp", 2},  {"log", 4},
    {"sqrt", 4},   {"rsqrt", 4},     {"sigmoid", 4},       {"silu", 5}, {"erf", 7},
    {"gelu", 9},   {"gelu_tanh", 9}, {"divide_exactly", 9}};

}  // namespace

bool is_long(const Expression& expression) {
  int instructions = 0;
  for (const auto& node : expression.nodes) {
    const auto* call = std::get_if<Expression::Call>(&node);
    if (call == nullptr) continue;
    const auto* known =
        std::ranges::find(kInstructions, call->function->name, &std::pair<std::string_view, int>::first);
    instructions += known == std::end(kInstructions) ? 1 : known->second;
  }
  return instructions > kMostInlined;
}

}  // namespace jit
