#include <fmt/format.h>
#include <fmt/ranges.h>
#include <jit/error.hpp>

#include "compiler/ops/gemm/cost.hpp"
#include "compiler/ops/gemm/table.hpp"

// What the planner sees of a GEMM: its ranges of rows, and the plans for each.
namespace jit {
namespace {

constexpr std::string_view kWgmma = "wgmma ";

// A split sum begins with the part of the block that owns the warp's rows. Two parts commute.
bool bits_follow_place(const GemmTile& tile) { return !tile.swap && tile.split > 2; }

Candidate wgmma_candidate(const Gemm& op, const GemmTile& tile, const GemmProblem& problem) {
  return {std::string(kWgmma) + tile.name(), TileModel(op, tile).cost(problem),
          [&op, tile] { return wgmma_plan(op, tile); }};
}

Candidate mma_candidate(const Gemm& op, Target target, const GemmProblem& problem) {
  std::vector<std::string> causes = {"wgmma exists on sm_90a alone"};
  if (target == Target::sm_90a) causes = tma_obstacles(op);
  if (op.b.packed || !op.a.scaled()) {
    throw InputError(fmt::format("{} need the wgmma kernel, which {} cannot run here: {}",
                                 op.a.scaled() ? "4-bit weights" : "16-bit tokens", name_of(target),
                                 fmt::join(causes, "; ")));
  }
  const GemmTile tile = mma_tile(op, problem);
  return {"mma " + tile.name(), 0, [&op, target, tile, causes] {
            Plan plan = mma_plan(op, target, tile);
            plan.slow_because = causes;
            return plan;
          }};
}

}  // namespace

bool Gemm::uses_wgmma(Target target) const {
  return target == Target::sm_90a && tma_obstacles(*this).empty();
}

i64 Gemm::row_scale() const {
  return groups == Groups::stacked ? std::max<i64>(batches().constant().value_or(2) / 2, 1) : 1;
}

std::vector<i64> Gemm::row_limits(Target target) const {
  if (target == Target::cpu) return {};
  std::vector<i64> limits = {16, 32, 64};
  if (uses_wgmma(target)) limits = {8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096};
  for (i64& limit : limits) limit *= row_scale();
  return limits;
}

std::vector<Candidate> Gemm::candidates(Target target, RowRange rows, bool rows_move) const {
  if (target == Target::cpu) return {{"tiles", 0, [this] { return cpu_plan(*this); }}};
  const GemmProblem problem(*this, rows.typical());
  if (!uses_wgmma(target)) return {mma_candidate(*this, target, problem)};
  std::vector<Candidate> result;
  for (const GemmTile& tile : offered_tiles(*this)) {
    if (rows_move && bits_follow_place(tile)) continue;
    if (suits(tile, problem)) result.push_back(wgmma_candidate(*this, tile, problem));
  }
  return result;
}

std::optional<Candidate> Gemm::candidate_named(Target target, RowRange rows, std::string_view name,
                                               bool rows_move) const {
  if (!uses_wgmma(target)) return Op::candidate_named(target, rows, name);
  const auto tile =
      name.starts_with(kWgmma) ? wgmma_tile_named(*this, name.substr(kWgmma.size())) : std::nullopt;
  if (!tile || (rows_move && bits_follow_place(*tile))) return std::nullopt;
  return wgmma_candidate(*this, *tile, GemmProblem(*this, rows.typical()));
}

std::span<const TableEntry> Gemm::table(Target target) const {
  if (rows().constant() || !uses_wgmma(target)) return {};
  std::call_once(table_made_, [this] {
    table_ = wgmma_table(*this);
    for (TableEntry& entry : table_) entry.plan.insert(0, kWgmma);
  });
  return table_;
}

}  // namespace jit
