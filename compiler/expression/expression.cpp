#include "compiler/expression/expression.hpp"

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace jit {

std::string Expression::text(const Words& names) const {
  std::vector<std::string> texts;
  // Node `at`, in brackets if it is an operator that binds less tightly than `least`.
  const auto operand = [&](size_t at, int least) {
    const auto* call = std::get_if<Call>(&nodes[at]);
    const bool loose =
        call != nullptr && !call->function->symbol.empty() && call->function->precedence < least;
    return loose ? '(' + texts[at] + ')' : texts[at];
  };
  const auto text_of = [&](const Call& call) {
    const auto& [name, arity, symbol, precedence] = *call.function;
    const std::vector<size_t>& at = call.arguments;
    if (symbol.empty()) {
      std::vector<std::string_view> arguments;
      for (const size_t argument : at) arguments.emplace_back(texts[argument]);
      return fmt::format("{}({})", name, fmt::join(arguments, ", "));
    }
    if (arity == 1) return fmt::format("{}{}", symbol, operand(at[0], precedence));
    return fmt::format("{} {} {}", operand(at[0], precedence == kComparison ? precedence + 1 : precedence),
                       symbol, operand(at[1], precedence + 1));
  };
  for (const auto& node : nodes) {
    if (const auto* variable = std::get_if<Variable>(&node)) texts.emplace_back(names[variable->slot]);
    if (const auto* number = std::get_if<float>(&node)) texts.push_back(fmt::format("{}", *number));
    if (const auto* call = std::get_if<Call>(&node)) texts.push_back(text_of(*call));
  }
  return texts.back();
}

bool Expression::uses(size_t slot) const {
  return std::ranges::any_of(nodes, [&](const auto& node) {
    const auto* variable = std::get_if<Variable>(&node);
    return variable != nullptr && variable->slot == slot;
  });
}

void Expression::divide_exactly() {
  for (auto& node : nodes) {
    auto* call = std::get_if<Call>(&node);
    if (call != nullptr && call->function->symbol == kExactDivision.symbol) call->function = &kExactDivision;
  }
}

}  // namespace jit
