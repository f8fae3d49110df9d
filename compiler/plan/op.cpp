#include "compiler/plan/op.hpp"

namespace jit {

Plan Candidate::plan() const {
  Plan built = build();
  built.name = name;
  return built;
}

std::optional<Candidate> Op::candidate_named(Target target, RowRange rows, std::string_view name) const {
  for (Candidate& candidate : candidates(target, rows)) {
    if (candidate.name == name) return std::move(candidate);
  }
  return std::nullopt;
}

}  // namespace jit
