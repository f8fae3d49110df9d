#include <algorithm>
#include <cmath>

#include "compiler/gemm/tile.hpp"

// The constants are microseconds, fitted so that the model ranks plans as `kernjit tune --verbose` timed them
// on an H100. It is made to rank: its absolute figures are rough.
namespace jit {
namespace {

// For one slab and one step of K. The tensor cores or their reads of shared memory set the pace.
constexpr double kTensorPerColumn = 1.31e-3;
constexpr double kSharedPerRow = 7.27e-4;
constexpr double kPromotion = 0.0544;
constexpr double kPromotionPerColumn = 4.27e-4;

constexpr double kLoadLatency = 0.696;
constexpr double kDramPerByte = 2.73e-7;
// Long GEMMs run at the power limit, where every row moved lowers the clock.
constexpr double kPowerPerSharedRow = 1.27e-6;
constexpr double kPowerPerL2Row = 4.35e-6;

constexpr double kEpilogue = 0.715;
constexpr double kStorePerColumn = 2.46e-3;
constexpr double kStorePerPanel = 0.108;
constexpr double kSwappedStorePerColumn = 0.0128;
constexpr double kReduction = 0.692;
constexpr double kReductionPerElement = 1.50e-4;
constexpr double kUnhiddenShare = 0.113;  // Of an epilogue that runs beside another mainloop.

constexpr double kLaunch = 0.187;
constexpr double kClusterLaunch = 0.171;
constexpr double kColdStart = 0.328;  // Saved where the next kernel finds room to start early.
constexpr double kFirstStagePerRow = 2.48e-3;
constexpr double kCrowding = 0.662;  // Blocks that may share an SM often do, and leave others idle.

// How many clusters of each size run at once: a cluster's SMs must lie in one GPC.
constexpr i64 kClusters[] = {0, kPlannedSms, 66, 39, 30, 22, 17, 15, 15};

double real(i64 value) { return static_cast<double>(value); }

double epilogue_cost(const GemmTile& tile, double rows) {
  if (tile.split > 1) return kEpilogue + kReduction + kReductionPerElement * rows * tile.n();
  const double per_column =
      tile.swap ? kSwappedStorePerColumn : kStorePerColumn + kStorePerPanel / tile.panel_columns();
  return kEpilogue + tile.slabs * tile.right * per_column;
}

}  // namespace

double wgmma_cost(const Gemm& op, const GemmProblem& problem, const GemmTile& tile) {
  const double clusters = real(problem.batches) * problem.tiles_down(i64{tile.m()} * tile.cluster_m) *
                          real(ceil_div(problem.n, i64{tile.n()} * tile.cluster_n));
  const double room = real(kClusters[tile.cluster()]);
  const double waves = std::ceil(clusters / (room * tile.resident));
  const double tiles_per_sm = std::max(std::ceil(clusters / room), tile.resident > 1 ? 1 + kCrowding : 1);
  const double steps = real(ceil_div(problem.steps(), tile.split));
  const double rows = real(std::min<i64>(tile.m(), problem.m));

  const double slab = std::max(kTensorPerColumn * tile.right, kSharedPerRow * (64 + tile.right));
  const double promotion = op.fast_accum ? 0 : kPromotion + kPromotionPerColumn * tile.right;
  const double epilogue = epilogue_cost(tile, rows);
  const double exposed_share = tile.teams > 1 || tile.resident > 1 ? kUnhiddenShare : 1;
  const double compute =
      steps * tile.slabs * std::max(tiles_per_sm * tile.warpgroups * slab, waves * (slab + promotion)) +
      (waves - 1) * exposed_share * epilogue;

  const double latency = waves * steps * kLoadLatency / (tile.stages - 1);
  const double dram = kDramPerByte * real(problem.batches) *
                      (real(problem.m + problem.n) * real(problem.k) +
                       real(problem.m) * real(problem.n) * size_of(op.out.dtype));
  const double power = clusters * tile.cluster() * steps *
                       (kPowerPerSharedRow * tile.slabs * tile.warpgroups * (64 + tile.right) +
                        kPowerPerL2Row * (rows / tile.cluster_n + real(tile.n()) / tile.cluster_m));

  const double spare_room = std::clamp(room * tile.resident / clusters - 1, 0.0, 1.0);
  const double start = kLaunch + (tile.cluster() > 1 ? kClusterLaunch : 0) + kColdStart * (1 - spare_room) +
                       kFirstStagePerRow * (rows + tile.n());
  // The four limits overlap, but not perfectly.
  return start + std::hypot(std::hypot(compute, latency), dram, power) + epilogue;
}

}  // namespace jit
