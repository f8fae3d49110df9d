#include <algorithm>
#include <array>
#include <cmath>

#include "compiler/gemm/tile.hpp"

// The constants are microseconds, fitted so that the model ranks plans as `kernjit tune --verbose` timed them
// on an H100. It is made to rank: its absolute figures are rough.
namespace jit {
namespace {

// What limits a product changes with its rows, so there is a value for up to 32, up to 128, and more.
using Fit = std::array<double, 3>;

// For one slab and one step of K. The tensor cores or their reads of shared memory set the pace.
constexpr Fit kTensorPerColumn = {2.09e-4, 8.52e-4, 1.09e-3};
constexpr Fit kSharedPerRow = {1.53e-4, 4.62e-4, 6.08e-4};
constexpr Fit kPromotion = {0.0105, 0.0198, 0.0619};
constexpr Fit kPromotionPerScale = {4.43e-4, 6.57e-4, 1.30e-3};

constexpr Fit kLoadLatency = {0.807, 0.149, 0.798};
constexpr Fit kDramPerByte = {2.75e-7, 2.43e-7, 2.39e-7};
// Of the weights, where several clusters read the same ones.
constexpr Fit kRereadShare = {0.0764, 0.198, 0.221};
constexpr Fit kIntakePerRow = {6.66e-4, 8.23e-5, 9.88e-4};  // From L2 into one SM.
// Its increase where blocks wait for each other's tokens.
constexpr Fit kTiedIntake = {0.137, 0.0626, 0.0674};
constexpr Fit kL2PerRow = {7.06e-7, 3.66e-7, 8.07e-6};
constexpr Fit kOverlap = {1.4, 1.17, 3.21};  // The limits above add up as a norm of this order.

constexpr Fit kEpilogue = {0.751, 0.645, 0.991};
constexpr Fit kStorePerColumn = {2.13e-3, 1.48e-3, 2.76e-4};
constexpr Fit kStorePerPanel = {0.0342, 0.0205, 0.0536};
constexpr Fit kDirectStorePerColumn = {4.94e-3, 5.51e-3, 4.13e-3};
constexpr Fit kWaitForPanels = {0.171, 0.166, 0.0246};
constexpr Fit kInboxPerByte = {1.03e-5, 2.41e-5, 3.87e-5};
constexpr Fit kLastWavePerByte = {3.72e-6, 4.66e-7, 6.49e-7};  // Of output, whose stores nothing hides.
// The share of an epilogue that another mainloop on its SM does not hide.
constexpr Fit kUnhiddenByTeam = {0.687, 0.856, 0.318};
constexpr Fit kUnhiddenByBlock = {1, 1, 0.39};

constexpr Fit kLaunch = {0.097, 0.297, 0.27};
constexpr Fit kClusterLaunch = {0.0778, 0.327, 0.754};
constexpr Fit kColdStart = {0.497, 0.361, 0.183};  // Saved where the next kernel finds room to start early.
constexpr Fit kWorthOfRoom = {3, 2.87, 1.9};       // How fast that saving grows with the room.
constexpr Fit kLaterRoom = {1.63, 5.09, 0.262};    // A factor on it where only a later wave leaves room.
constexpr Fit kEarlyShare = {0.799, 0.213, 2.3};   // Of the stages, which are then full before it begins.
// Blocks that may share an SM often do, and leave others idle.
constexpr Fit kCrowding = {0.306, 0.3, 0.306};
// How far the fullest SM, and not the mean one, then sets the pace.
constexpr Fit kUnevenness = {0.309, 1, 1};
constexpr Fit kLateCrowding = {0.0427, 0.566, 0.138};  // Crowding where there are no more blocks than SMs.

// How many clusters of each size run at once: a cluster's SMs must lie in one GPC.
constexpr i64 kClusters[] = {0, kPlannedSms, 66, 39, 30, 22, 17, 15, 15};

double real(i64 value) { return static_cast<double>(value); }

}  // namespace

double wgmma_cost(const Gemm& op, const GemmProblem& problem, const GemmTile& tile) {
  const auto at = [&](const Fit& fit) { return fit[problem.m <= 32 ? 0 : problem.m <= 128 ? 1 : 2]; };
  const double clusters = problem.clusters(tile);
  const double blocks = clusters * tile.cluster();
  const double fill = clusters / real(kClusters[tile.cluster()]);
  const double waves = std::ceil(fill / tile.resident);
  const double crowding = at(blocks <= kPlannedSms ? kLateCrowding : kCrowding);
  const double tiles_per_sm =
      tile.resident == 1 ? waves : std::max(std::lerp(fill, std::ceil(fill), at(kUnevenness)), 1 + crowding);
  const double steps = real(ceil_div(problem.steps(), tile.split));
  const double rows = real(std::min<i64>(tile.m(), problem.m));

  const double store = tile.panels == 0 ? at(kDirectStorePerColumn)
                                        : at(kStorePerColumn) + at(kStorePerPanel) / tile.panel_columns(op);
  const int waits = tile.panels == 0 || tile.teams > 1 ? 0 : tile.rounds(op) - (tile.defer ? 2 : 1);
  const double epilogue = at(kEpilogue) + tile.slabs * tile.right * store + at(kWaitForPanels) * waits +
                          at(kInboxPerByte) * tile.inbox_bytes();
  const double exposed_share = tile.teams > 1      ? at(kUnhiddenByTeam)
                               : tile.resident > 1 ? at(kUnhiddenByBlock)
                                                   : 1;

  const double slab =
      std::max(at(kTensorPerColumn) * tile.right, at(kSharedPerRow) * (64 * tile.pieces + tile.right));
  // A second set of partials hides most of it.
  const double promotion = op.fast_accum
                               ? 0
                               : at(kPromotion) * tile.pieces / (tile.partials() * tile.partials()) +
                                     at(kPromotionPerScale) * tile.scale_registers(op);
  const double compute =
      steps * tile.slabs * std::max(tiles_per_sm * tile.warpgroups * slab, waves * (slab + promotion)) +
      (waves - 1) * exposed_share * epilogue;

  const double vacancy = waves - fill / tile.resident;  // In the last wave.
  const double spare_room = std::min(vacancy * at(kWorthOfRoom) * (waves == 1 ? 1 : at(kLaterRoom)), 1.0);
  const double steps_ahead = std::min(waves * steps, at(kEarlyShare) * spare_room * tile.stages);
  const double latency = (waves * steps - steps_ahead) * at(kLoadLatency) / (tile.stages - 1);
  const double intake = tiles_per_sm * steps * (rows + tile.n()) * at(kIntakePerRow) *
                        (tile.cluster_n > 1 ? 1 + at(kTiedIntake) : 1);
  const double l2 =
      blocks * steps * (rows / tile.cluster_n + real(tile.n()) / tile.cluster_m) * at(kL2PerRow);

  const double tokens =
      real(problem.batches) * (problem.mean_group != 0 ? problem.mean_group : real(problem.m));
  const double out_bytes = tokens * real(problem.n) * size_of(op.out.dtype) * tile.columns(op) / tile.n();
  const double reads = problem.m > i64{tile.m()} * tile.cluster_m ? 1 + at(kRereadShare) : 1;
  const double dram =
      (out_bytes + (tokens + reads * real(problem.batches) * real(problem.n)) * real(problem.k)) *
      at(kDramPerByte);

  double limits = 0;
  for (const double limit : {compute, intake, latency, l2, dram}) limits += std::pow(limit, at(kOverlap));
  return at(kLaunch) + (tile.cluster() > 1 ? at(kClusterLaunch) : 0) + at(kColdStart) * (1 - spare_room) +
         std::pow(limits, 1 / at(kOverlap)) + epilogue +
         at(kLastWavePerByte) * out_bytes / std::max(fill / tile.resident, 1.0);
}

}  // namespace jit
