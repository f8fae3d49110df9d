#include <algorithm>
#include <cmath>

#include "compiler/gemm/tile.hpp"

// The constants are microseconds, fitted so that the model ranks plans as `kernjit tune --verbose` timed them
// on an H100. It is made to rank: its absolute figures are rough.
namespace jit {
namespace {

// For one slab and one step of K. The tensor cores or their reads of shared memory set the pace.
constexpr double kTensorPerColumn = 1.58e-3;
constexpr double kSharedPerRow = 1.11e-3;
constexpr double kPromotion = 0.0374;
constexpr double kPromotionPerColumn = 8.20e-4;

constexpr double kLoadLatency = 0.665;
constexpr double kDramPerByte = 1.95e-7;
constexpr double kIntakePerRow = 1.45e-3;  // From L2 into one SM.
// Long GEMMs run at the power limit, where every row moved lowers the clock.
constexpr double kPowerPerSharedRow = 9.18e-7;
constexpr double kPowerPerL2Row = 3.48e-6;

constexpr double kEpilogue = 0.149;
constexpr double kStorePerColumn = 8.65e-3;
constexpr double kStorePerPanel = 0.137;
constexpr double kSwappedStorePerColumn = 0.0332;
constexpr double kReduction = 0.11;
// The share of an epilogue that another mainloop on its SM does not hide.
constexpr double kUnhiddenByTeam = 0.149;
constexpr double kUnhiddenByBlock = 0.355;

constexpr double kLaunch = 0.301;
constexpr double kClusterLaunch = 0.451;
constexpr double kColdStart = 1.14;   // Saved where the next kernel finds room to start early.
constexpr double kEarlyShare = 0.15;  // Of the stages, which are then full before it begins.
constexpr double kFirstStagePerRow = 1.72e-4;
constexpr double kCrowding = 0.263;  // Blocks that may share an SM often do, and leave others idle.

// How many clusters of each size run at once: a cluster's SMs must lie in one GPC.
constexpr i64 kClusters[] = {0, kPlannedSms, 66, 39, 30, 22, 17, 15, 15};

double real(i64 value) { return static_cast<double>(value); }

double epilogue_cost(const Gemm& op, const GemmTile& tile) {
  const double per_column =
      tile.swap ? kSwappedStorePerColumn : kStorePerColumn + kStorePerPanel / tile.panel_columns(op);
  const double waits = tile.panels > 0 ? tile.rounds(op) - 1 - tile.defer : 0;
  return kEpilogue + tile.slabs * tile.right * per_column * (tile.swap ? 0.5 : 0.45) + 0.5 * waits +
         (tile.split > 1 ? kReduction + 4e-5 * tile.inbox_bytes() : 0);
}

}  // namespace

double wgmma_cost(const Gemm& op, const GemmProblem& problem, const GemmTile& tile) {
  const double clusters = problem.clusters(tile);
  const double room = real(kClusters[tile.cluster()]);
  const double waves = std::ceil(clusters / (room * tile.resident));
  const double tiles_per_sm = std::max(std::ceil(clusters / room), tile.resident > 1 ? 1 + kCrowding : 1);
  const double steps = real(ceil_div(problem.steps(), tile.split));
  const double rows = real(std::min<i64>(tile.m(), problem.m));

  const double slab = std::max(kTensorPerColumn * tile.right, kSharedPerRow * (64 + tile.right));
  const double promotion = op.fast_accum ? 0 : kPromotion + kPromotionPerColumn * tile.right;
  const double epilogue = epilogue_cost(op, tile);
  const double exposed_share = tile.teams > 1 ? kUnhiddenByTeam : tile.resident > 1 ? kUnhiddenByBlock : 1;
  const double compute =
      steps * tile.slabs * std::max(tiles_per_sm * tile.warpgroups * slab, waves * (slab + promotion)) +
      (waves - 1) * exposed_share * epilogue;

  const double spare_room = std::clamp(room * tile.resident / clusters - 1, 0.0, 1.0);
  const double steps_ahead = std::min(waves * steps, kEarlyShare * spare_room * tile.stages);
  const double latency = (waves * steps - steps_ahead) * kLoadLatency / (tile.stages - 1);
  const double intake = tiles_per_sm * steps * (rows + tile.n()) * kIntakePerRow;
  const double dram = kDramPerByte * real(problem.batches) *
                      (real(problem.m + problem.n) * real(problem.k) +
                       real(problem.m) * real(problem.n) * size_of(op.out.dtype));
  const double power = clusters * tile.cluster() * steps *
                       (kPowerPerSharedRow * tile.slabs * tile.warpgroups * (64 + tile.right) +
                        kPowerPerL2Row * (rows / tile.cluster_n + real(tile.n()) / tile.cluster_m));

  const double start = kLaunch + (tile.cluster() > 1 ? kClusterLaunch : 0) + kColdStart * (1 - spare_room) +
                       kFirstStagePerRow * (rows + tile.n());
  // The limits overlap, but not perfectly.
  return start + std::hypot(std::hypot(std::max(compute, intake), latency), dram, power) + epilogue;
}

}  // namespace jit
