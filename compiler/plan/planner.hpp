#pragma once

#include <vector>

#include "compiler/plan/tuning.hpp"
#include "compiler/spec/parsed.hpp"

namespace jit {

// The ranges of rows, ascending. Many of them may share a plan.
std::vector<RowRange> all_ranges(const Spec& spec, Target target, const Tuning& tuning = {});
// Those that a launch within the spec's bounds can fall in. Bounds never move their ends.
std::vector<RowRange> variants_of(const Spec& spec, Target target, const Tuning& tuning = {});

// The plans on offer, cheapest first.
std::vector<Candidate> ranked_candidates(const Spec& spec, Target target, RowRange rows);

// Null if the op has no table.
const TableEntry* table_entry(const Spec& spec, Target target, RowRange rows);

// The plan that `tuning` names if it is still legal, or else that of the op's table, or else the cheapest.
Candidate chosen_candidate(const Spec& spec, Target target, RowRange rows, const Tuning& tuning = {});
Plan plan_for(const Spec& spec, Target target, RowRange rows, const Tuning& tuning = {});

}  // namespace jit
