#include <algorithm>
#include <cmath>

#include "compiler/gemm/tile.hpp"

namespace jit {

double wgmma_cost(const Gemm& op, const GemmProblem& problem, const GemmTile& tile) {
  const auto real = [](i64 value) { return static_cast<double>(value); };
  const double clock = 1700;
  const double clusters = real(problem.batches * ceil_div(problem.m, tile.m() * tile.cluster_m) *
                               ceil_div(problem.n, tile.n() * tile.cluster_n));
  const double blocks = clusters * tile.cluster();
  const int sms = tile.cluster() <= 2 ? kPlannedSms : 126;
  const double per_sm = std::ceil(blocks / sms);
  const double together = std::min<double>(per_sm, tile.resident);
  const double waves = std::ceil(blocks / (sms * tile.resident));
  const double steps = real(ceil_div(problem.steps(), tile.split));
  const double m = real(std::min<i64>(tile.m(), problem.m));

  const double slab = std::max(2.0 * tile.right, 64.0 + tile.right);
  const double tensor = per_sm * steps * slab * tile.slabs * tile.warpgroups / clock;
  const double serial = waves * steps * tile.slabs * (slab + (op.fast_accum ? 20 : 120 + tile.right)) / clock;
  const double ingest = per_sm * steps * (m + tile.n()) * 128 / 50 / clock;
  const double latency = waves * steps * 0.7 / tile.stages;
  const double out = real(problem.batches * problem.m * problem.n * size_of(op.out.dtype));
  const double l2 =
      (out + blocks * steps * 128 * (m / tile.cluster_n + real(tile.n()) / tile.cluster_m)) / 6e6;
  const double dram = (out + real(problem.batches * (problem.m + problem.n) * problem.k)) / 3e6;
  double epilogue = 300 + (tile.panels > 0 ? 4.0 : 10.0) * tile.slabs * tile.right;
  if (tile.split > 1) epilogue = 700 + m * tile.n() / 6;
  const double exposed = (tile.teams > 1 || together > 1 ? 1 + 0.2 * (waves - 1) : waves) * epilogue / clock;
  double sum = 0;
  for (const double term : {std::max(tensor, serial), ingest, latency, l2, dram}) sum += std::pow(term, 6);
  return std::pow(sum, 1.0 / 6) + exposed + (tile.resident == 2 && per_sm == 1 ? 1.0 : 1.7);
}

}  // namespace jit
