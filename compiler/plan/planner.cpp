#include "compiler/plan/planner.hpp"

#include <algorithm>

namespace jit {

std::vector<RowRange> all_ranges(const Spec& spec, Target target, const Tuning& tuning) {
  const Op& op = *spec.parsed().op;
  if (const auto rows = op.rows().constant()) return {{*rows, *rows}};

  std::vector<i64> limits = op.row_limits(target);
  for (const TableEntry& entry : op.table(target)) limits.push_back(entry.last_row);
  std::ranges::copy(tuning.row_limits(spec, target), std::back_inserter(limits));
  limits.push_back(kMaxElements + 1);
  std::ranges::sort(limits);
  limits.erase(std::ranges::unique(limits).begin(), limits.end());

  std::vector<RowRange> ranges;
  for (const i64 last : limits) ranges.push_back({ranges.empty() ? 0 : ranges.back().max + 1, last});
  return ranges;
}

std::vector<RowRange> variants_of(const Spec& spec, Target target, const Tuning& tuning) {
  std::vector<i64> lowest;
  std::vector<i64> highest;
  for (const Dim& dim : spec.parsed().dims) {
    lowest.push_back(round_up(dim.min, dim.multiple_of));
    highest.push_back(dim.max);
  }
  const Extent rows = spec.parsed().op->rows();
  const RowRange reachable{rows.evaluate(lowest), rows.evaluate(highest)};

  std::vector<RowRange> variants = all_ranges(spec, target, tuning);
  std::erase_if(variants,
                [&](RowRange range) { return range.max < reachable.min || range.min > reachable.max; });
  return variants;
}

std::vector<Candidate> ranked_candidates(const Spec& spec, Target target, RowRange rows) {
  std::vector<Candidate> candidates = spec.parsed().op->candidates(target, rows);
  std::ranges::stable_sort(candidates, {}, &Candidate::cost);
  return candidates;
}

const TableEntry* table_entry(const Spec& spec, Target target, RowRange rows) {
  const std::span<const TableEntry> table = spec.parsed().op->table(target);
  const auto entry = std::ranges::lower_bound(table, rows.max, {}, &TableEntry::last_row);
  return entry == table.end() ? nullptr : &*entry;
}

Candidate chosen_candidate(const Spec& spec, Target target, RowRange rows, const Tuning& tuning) {
  const Op& op = *spec.parsed().op;
  if (const std::string tuned = tuning.choice(spec, target, rows); !tuned.empty()) {
    if (auto candidate = op.candidate_named(target, rows, tuned)) return *candidate;
  }
  if (const TableEntry* entry = table_entry(spec, target, rows)) {
    if (auto candidate = op.candidate_named(target, rows, entry->plan)) return *candidate;
  }
  return std::ranges::min(op.candidates(target, rows), {}, &Candidate::cost);
}

Plan plan_for(const Spec& spec, Target target, RowRange rows, const Tuning& tuning) {
  return chosen_candidate(spec, target, rows, tuning).plan();
}

}  // namespace jit
