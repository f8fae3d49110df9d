#include "compiler/ops/gemm/cast.hpp"

#include <algorithm>

#include "compiler/ops/gemm/tile.hpp"

namespace jit {
namespace {

Launch count_rows_launch(const Gemm& op, Target target) {
  Launch launch{.file = template_file("gemm", "gemm_count_rows", target)};
  launch.view("a", op.a.codes);
  launch.view("counts", *op.counts);
  launch.view("total_rows", op.cast->row_counts->with_rank(1));
  return launch;
}

}  // namespace

void add_cast(SpecReader& spec, Gemm& op, Quantize output, DType dtype) {
  Quantize& cast = op.cast.emplace(std::move(output));
  if (op.batch_invariant && cast.couples_rows()) {
    spec["batch_invariant"].fail(
        "this recipe computes one scale from several rows, so they change each other's bits: use a scale for "
        "each row or block of a row, or a static one");
  }
  // As a tile that casts does, so that the plan has no say in which rows are written.
  cast.skips_uncounted = op.counts && Gemm::tile_may_cast(cast.recipe);
  if (!cast.in_place) cast.x = spec.temporary("result", dtype, cast.outputs[0].q.shape);
  cast.row_counts =
      op.groups == Gemm::Groups::stacked ? spec.temporary("total_rows", DType::i64, {}) : op.counts;
  op.out = (op.casts_itself() ? cast.outputs[0].q : cast.x).with_rank(3);
}

bool Gemm::tile_may_cast(const Recipe& recipe) {
  const ScaleGrid& grid = recipe.grid;
  const bool in_runs = grid.block == ScaleGrid::Block::tile && grid.rows == 1 && grid.cols == kScaledColumns;
  return in_runs || !recipe.scales_by_amax();
}

bool Gemm::casts_later(Target target) const {
  return cast && !(casts_itself() && (target == Target::cpu || uses_wgmma(target)));
}

int Gemm::cast_columns() const {
  return cast->recipe.grid.block == ScaleGrid::Block::tensor ? 32 : kScaledColumns;
}

Workspace Gemm::workspace(Target target) const {
  if (!casts_later(target)) return {};
  Workspace space{cast->workspace_bytes()};
  if (!cast->in_place) space.temporaries.push_back({cast->x});
  if (groups == Groups::stacked) space.temporaries.push_back({*cast->row_counts});
  return space;
}

Plan with_cast(const Gemm& op, Target target, Launch product, bool casts, bool few_rows) {
  Plan plan{.launches = {std::move(product)}};
  if (!op.cast) return plan;
  if (casts) {
    if (op.cast->reports_amax())
      plan.launches.insert(plan.launches.begin(), op.cast->reset_launch(target, true));
    return plan;
  }
  if (op.groups == Gemm::Groups::stacked) plan.launches.push_back(count_rows_launch(op, target));
  std::ranges::copy(op.cast->cast_launches(target, few_rows), std::back_inserter(plan.launches));
  return plan;
}

}  // namespace jit
