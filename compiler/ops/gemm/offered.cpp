#include <algorithm>

#include "compiler/ops/gemm/tile.hpp"

// Which of the legal tiles the planner chooses among. The others never won a timing by enough to matter.
namespace jit {
namespace {

constexpr int kPlentyOfStages = 8;

bool offers_shape(const Gemm& op, const GemmTile& tile, i64 n) {
  if (tile.right > 32 && tile.right % 16 != 0) return false;
  if (tile.warpgroups == 3 && !op.widens() && (tile.right < 64 || op.parts() > 1)) return false;
  // Beside that many sums, the loads of an epilogue's inputs spill hundreds of bytes.
  if (tile.mma_tiles * tile.right >= 320 && !op.epilogue.inputs.empty()) return false;
  const int grain = tile.swap ? 64 : op.casts_itself() ? op.cast_columns() * tile.n() / tile.columns(op) : 16;
  if (tile.n() >= n + grain) return false;
  // Pieces let a lone warpgroup promote under its own wgmma, and make room for a wide tile's sums.
  return tile.pieces == 1 || tile.right >= 160 || tile.warpgroups == 1;
}

bool offers_split(const Gemm& op, const GemmTile& tile, const GemmProblem& least) {
  // Each part needs two steps, and all of them a place in the first wave.
  return tile.split == 1 || (op.k().constant() && 2 * i64{tile.split} <= least.steps() &&
                             least.clusters(tile) * tile.cluster() <= 2 * kPlannedSms);
}

// Fewer panels must earn one more stage. Small tiles may also store straight from their registers.
void add_worthwhile(const std::vector<GemmTile>& legal, std::vector<GemmTile>& offered) {
  int most_stages[] = {0, 0};  // With one resident block, and with two.
  for (const GemmTile& tile : legal) {
    int& most = most_stages[tile.resident - 1];
    const bool earns = tile.stages > most && most < kPlentyOfStages && (tile.panels > 0 || most == 0);
    if (!earns && !(tile.panels == 0 && tile.swap && tile.mma_tiles * tile.right <= 64)) continue;
    offered.push_back(tile);
    most = tile.stages;
  }
}

}  // namespace

std::vector<GemmTile> offered_tiles(const Gemm& op) {
  const GemmProblem least(op, 1);
  std::vector<GemmTile> tiles;
  for (const GemmTile& shape : wgmma_shapes(op)) {
    if (!offers_shape(op, shape, least.n)) continue;
    for (const GemmTile& tile : in_clusters(op, shape)) {
      const bool all_have_work = tile.n() * i64{tile.cluster_n - 1} < least.n;
      const bool few_tokens_to_share = op.widens() && tile.cluster_n > 1 && tile.right < 96;
      if (offers_split(op, tile, least) && ((all_have_work && !few_tokens_to_share) || tile.shares_runs(op)))
        add_worthwhile(completions(op, tile), tiles);
    }
  }
  return tiles;
}

bool suits(const GemmTile& tile, const GemmProblem& problem) {
  const i64 rows = i64{tile.m()} * tile.cluster_m;
  // Its rows are more than half full, and narrow ones are few.
  if (rows >= 2 * std::max<i64>(problem.m, tile.swap ? 8 : 33)) return false;
  if (!tile.swap && problem.m <= 16) return false;
  if (tile.swap && tile.right < std::min<i64>(problem.m / 4, 96)) return false;
  const double blocks = problem.clusters(tile) * tile.cluster();
  if (tile.split > 1) return blocks <= 2 * kPlannedSms;
  return tile.teams == 1 || blocks > kPlannedSms;
}

}  // namespace jit
