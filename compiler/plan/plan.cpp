#include "compiler/plan/plan.hpp"

namespace jit {

void Launch::add(std::string name, Member::Value value) {
  members.push_back({std::move(name), std::move(value)});
}

}  // namespace jit
