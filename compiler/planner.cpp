#include "compiler/planner.hpp"

#include <algorithm>

namespace jit {

std::vector<RowRange> variants_of(const Spec& spec, Target target) {
  const Op& op = *spec.parsed().op;
  if (const auto rows = op.rows().constant()) return {{*rows, *rows}};

  std::vector<i64> lowest;
  std::vector<i64> highest;
  for (const Dim& dim : spec.parsed().dims) {
    lowest.push_back(round_up(dim.min, dim.multiple_of));
    highest.push_back(dim.max);
  }
  const RowRange reachable{op.rows().evaluate(lowest), op.rows().evaluate(highest)};

  std::vector<i64> limits = op.row_limits(target);
  limits.push_back(kMaxElements + 1);
  std::vector<RowRange> variants;
  i64 first = 0;
  for (const i64 last : limits) {
    if (last >= reachable.min && first <= reachable.max) variants.push_back({first, last});
    first = last + 1;
  }
  return variants;
}

std::vector<Candidate> ranked_candidates(const Spec& spec, Target target, RowRange rows) {
  std::vector<Candidate> candidates = spec.parsed().op->candidates(target, rows);
  std::ranges::stable_sort(candidates, {}, &Candidate::cost);
  return candidates;
}

Plan plan_for(const Spec& spec, Target target, RowRange rows, const Tuning& tuning) {
  const std::vector<Candidate> candidates = ranked_candidates(spec, target, rows);
  const auto tuned = std::ranges::find(candidates, tuning.choice(spec, target, rows), &Candidate::name);
  const Candidate& chosen = tuned == candidates.end() ? candidates.front() : *tuned;
  Plan plan = chosen.build();
  plan.name = chosen.name;
  return plan;
}

}  // namespace jit
