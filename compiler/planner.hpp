#pragma once

#include <vector>

#include "compiler/spec/parsed.hpp"
#include "compiler/tuning.hpp"

namespace jit {

// The ranges that a launch within the spec's bounds can fall in, ascending. Bounds never move their ends.
std::vector<RowRange> variants_of(const Spec& spec, Target target);

// The legal plans, cheapest first.
std::vector<Candidate> ranked_candidates(const Spec& spec, Target target, RowRange rows);

// The plan that `tuning` names if it is still legal, or else the cheapest.
Plan plan_for(const Spec& spec, Target target, RowRange rows, const Tuning& tuning = {});

}  // namespace jit
