#include "compiler/plan/plan.hpp"

namespace jit {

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
