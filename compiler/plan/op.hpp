#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "compiler/plan/plan.hpp"
#include "compiler/plan/target.hpp"
#include "compiler/plan/workspace.hpp"

namespace jit {

// The values of the row (token) dimension that one compiled variant serves, both ends included.
struct RowRange {
  i64 min = 0;
  i64 max = 0;

  // What the variant is planned and tuned for: its top, unless it has none.
  i64 typical() const { return max > kMaxElements ? std::max<i64>(min, 16384) : max; }
};

// A legal plan, scored but not yet built.
struct Candidate {
  std::string name;  // Its chosen_settings are unique among its rivals, and stable: tuning stores them.
  double cost = 0;
  std::function<Plan()> build;

  Plan plan() const;  // Built, and with its name.
};

// The plans of one spec, over all of its ranges and with any tuning that `kernjit tune` writes.
inline constexpr size_t kMostBinaries = 24;

// A row of an op's table: the plan for the rows after those of the entry before.
struct TableEntry {
  i64 last_row = 0;
  std::string plan;
};

// A parsed op. Planning is a pure function of it, the target and the range.
class Op {
 public:
  virtual ~Op() = default;

  virtual Extent rows() const = 0;
  // The ascending upper ends of all ranges but the last. Released tuning files count on them.
  virtual std::vector<i64> row_limits(Target target) const = 0;
  // Never empty. The candidates may refer to this op.
  virtual std::vector<Candidate> candidates(Target target, RowRange rows) const = 0;
  // An op may know more plans by name than it offers.
  virtual std::optional<Candidate> candidate_named(Target target, RowRange rows, std::string_view name) const;
  // Divides the ranges further, among a few plans. With none, each range takes its cheapest candidate.
  virtual std::span<const TableEntry> table(Target /*target*/) const { return {}; }
  // For all of its plans, since a caller allocates before one is chosen.
  virtual Workspace workspace(Target /*target*/) const { return {}; }
};

}  // namespace jit
