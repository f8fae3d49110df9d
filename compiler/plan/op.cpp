#include "compiler/plan/op.hpp"

#include "compiler/plan/plan_name.hpp"

namespace jit {

Plan Candidate::plan() const {
  Plan built = build();
  built.name = name;
  return built;
}

std::optional<Candidate> Op::candidate_named(Target target, RowRange rows, std::string_view name) const {
  const std::string wanted = chosen_settings(name);
  for (Candidate& candidate : candidates(target, rows)) {
    if (chosen_settings(candidate.name) == wanted) return std::move(candidate);
  }
  return std::nullopt;
}

}  // namespace jit
