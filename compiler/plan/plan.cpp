#include "compiler/plan/plan.hpp"

#include <fmt/format.h>

#include "compiler/expression/length.hpp"

namespace jit {

std::string template_file(std::string_view family, std::string_view kernel, Target target) {
  return target == Target::cpu ? fmt::format("{}/cpu/{}.hpp", family, kernel)
                               : fmt::format("{}/cuda/{}.cuh", family, kernel);
}

void Launch::formula(const Formula& formula, member::Inputs given) {
  constant("kGated", formula.gated);
  constant("kLongExpression", is_long(formula.expression));
  add("evaluate", formula.expression);
  inputs(Formula::kFirstInput, std::move(given));
}

void Launch::inputs(size_t first_slot, member::Inputs given) {
  constant("kValues", first_slot + given.size());
  for (size_t slot = first_slot; member::Input & input : given) input.slot = slot++;
  add("for_each_input", std::move(given));
}

void Launch::add(std::string name, Member::Value value) {
  members.push_back({std::move(name), std::move(value)});
}

}  // namespace jit
