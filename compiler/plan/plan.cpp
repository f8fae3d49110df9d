#include "compiler/plan/plan.hpp"

#include <fmt/format.h>

namespace jit {

std::string template_file(std::string_view family, std::string_view kernel, Target target) {
  return target == Target::cpu ? fmt::format("{}/cpu/{}.hpp", family, kernel)
                               : fmt::format("{}/cuda/{}.cuh", family, kernel);
}

void Launch::formula(const Formula& formula, member::Inputs inputs) {
  constant("kGated", formula.gated);
  constant("kValues", Formula::kFirstInput + inputs.size());
  add("evaluate", formula.expression);
  add("for_each_input", std::move(inputs));
}

void Launch::add(std::string name, Member::Value value) {
  members.push_back({std::move(name), std::move(value)});
}

}  // namespace jit
