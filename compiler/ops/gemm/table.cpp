#include "compiler/ops/gemm/table.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <set>

#include "compiler/ops/gemm/cost.hpp"

namespace jit {
namespace {

constexpr size_t kMostTiles = 18;    // Tuning may add some, up to kMostBinaries.
constexpr size_t kShortlisted = 2;   // From each cell.
constexpr double kLeastGain = 0.03;  // Worth a binary: about 4% of the time, over a doubling of the rows.
// What a tile with no rows would lose. The model knows nothing of those that are half empty or more.
constexpr double kEmptyRows = 0.06;

// Rows that share a tile. It is chosen for the last of them.
struct Cell {
  i64 last_row;
  double weight;  // The logarithm of its span, so that each doubling of the rows counts alike.
  GemmProblem problem;
  double best = 0;  // Microseconds, with any tile.
};

std::vector<Cell> cells_of(const Gemm& op) {
  std::vector<Cell> cells;
  for (i64 last = 0; last < 32768;) {
    const i64 width = last < 32      ? 8
                      : last < 512   ? 16
                      : last < 2048  ? 32
                      : last < 8192  ? 128
                      : last < 16384 ? 256
                                     : last;
    last += width;
    const i64 rows = last * op.row_scale();
    const double weight = last == width
                              ? 2  // Three doublings.
                              : 2.0 * static_cast<double>(width) / static_cast<double>(2 * last - width);
    cells.push_back({rows, weight, GemmProblem(op, rows)});
  }
  cells.back().last_row = kMaxElements + 1;
  return cells;
}

// The tiles that are among the fastest in some cell. Sets each cell's best time.
std::vector<TileModel> shortlist(const Gemm& op, std::vector<Cell>& cells) {
  std::vector<TileModel> all;
  for (const GemmTile& tile : offered_tiles(op)) all.emplace_back(op, tile);
  using Ranked = std::pair<double, size_t>;
  std::array<Ranked, kShortlisted> leaders{};
  std::set<size_t> chosen;
  // More rows hardly ever cost less. So a tile is passed over until the leaders cost what it last did.
  std::vector<double> least_costs(all.size());
  for (Cell& cell : cells) {
    const auto before = leaders;
    leaders.fill({std::numeric_limits<double>::infinity(), 0});
    const auto enter = [&](size_t i) {
      if (least_costs[i] > leaders.back().first || !suits(all[i].tile(), cell.problem)) return;
      const Ranked entry(all[i].cost(cell.problem), i);
      least_costs[i] = entry.first / kMostCostDrop;
      if (entry > leaders.back() || std::ranges::count(leaders, entry) != 0) return;
      leaders.back() = entry;
      std::ranges::sort(leaders);
    };
    for (const Ranked& leader : before) enter(leader.second);  // They rule most of the others out.
    for (size_t i = 0; i < all.size(); ++i) enter(i);
    for (const Ranked& leader : leaders) chosen.insert(leader.second);
    cell.best = leaders[0].first;
  }
  std::vector<TileModel> result;
  for (const size_t i : chosen) result.push_back(all[i]);
  return result;
}

// For each cell, what a tile loses against the best. Large losses count for more than their size.
using Losses = std::vector<double>;

Losses losses_of(const TileModel& model, const std::vector<Cell>& cells) {
  Losses losses;
  for (const Cell& cell : cells) {
    const double empty = 1 - static_cast<double>(cell.problem.m) / model.tile().m();
    const double loss = std::max(model.cost(cell.problem) / cell.best - 1, 0.0) +
                        (empty >= 0.5 ? kEmptyRows * empty * empty : 0);
    losses.push_back(cell.weight * loss * (1 + 10 * loss));
  }
  return losses;
}

// The least loss in each cell among the tiles `taken`, less the one at `without`.
Losses least_of(const std::vector<Losses>& tiles, const std::vector<size_t>& taken, size_t without) {
  Losses least(tiles[0].size(), std::numeric_limits<float>::max());
  for (size_t place = 0; place < taken.size(); ++place) {
    if (place != without) std::ranges::transform(least, tiles[taken[place]], least.begin(), std::ranges::min);
  }
  return least;
}

// The tile that leaves the least loss in all when it joins the others, and that loss.
std::pair<double, size_t> best_addition(const std::vector<Losses>& tiles, const Losses& others) {
  std::pair<double, size_t> best(std::numeric_limits<double>::infinity(), 0);
  for (size_t tile = 0; tile < tiles.size(); ++tile) {
    double total = 0;
    for (size_t cell = 0; cell < others.size(); ++cell) total += std::min(others[cell], tiles[tile][cell]);
    best = std::min(best, {total, tile});
  }
  return best;
}

// Greedily. The first were chosen as compromises, so each place is then filled again, knowing the others.
std::vector<size_t> cover(const std::vector<Losses>& tiles) {
  std::vector<size_t> taken;
  for (double loss = std::numeric_limits<double>::infinity(); taken.size() < kMostTiles;) {
    const auto [left, tile] = best_addition(tiles, least_of(tiles, taken, taken.size()));
    if (loss - left < kLeastGain) break;
    loss = left;
    taken.push_back(tile);
  }
  for (size_t place = 0; place < taken.size(); ++place)
    taken[place] = best_addition(tiles, least_of(tiles, taken, place)).second;
  return taken;
}

}  // namespace

std::vector<TableEntry> wgmma_table(const Gemm& op) {
  std::vector<Cell> cells = cells_of(op);
  const std::vector<TileModel> models = shortlist(op, cells);
  std::vector<Losses> losses;
  for (const TileModel& model : models) losses.push_back(losses_of(model, cells));
  const std::vector<size_t> taken = cover(losses);

  std::vector<TableEntry> table;
  for (size_t cell = 0, before = models.size(); cell < cells.size(); ++cell) {
    const size_t best = std::ranges::min(taken, {}, [&](size_t tile) { return losses[tile][cell]; });
    if (best != before) table.push_back({.plan = models[best].tile().name()});
    table.back().last_row = cells[cell].last_row;
    before = best;
  }
  return table;
}

}  // namespace jit
