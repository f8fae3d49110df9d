#include "compiler/ops/gemm/cost.hpp"

#include <algorithm>
#include <cmath>

// Square roots are the only functions used. They round alike everywhere, so all hosts choose the same plans.
namespace jit {
namespace {

// How many clusters of each size run at once: a cluster's SMs must lie in one GPC.
constexpr double kClusters[] = {0, kPlannedSms, 66, 39, 30, 22, 17, 15, 15};

constexpr double kStragglerPrice = 1.1;
constexpr double kSerializedPrice = 1.1;  // An estimate: no kept timing has such a tile.

// From the timings of `tune`, and `calibrate` leaves it alone. Beside FP8 weights it steers to worse tiles.
constexpr double kGatherPerRow = 0.005;

double real(i64 value) { return static_cast<double>(value); }
double square(double value) { return value * value; }

// Limits that act at once: the largest counts, and one that comes near it adds a little.
double slowest(auto... limits) { return std::sqrt(std::sqrt((square(square(limits)) + ...))); }

// Of one warpgroup in one step: columns of sums, and rows that the tensor cores read for them.
int sum_columns(const GemmTile& tile) { return tile.mma_tiles * tile.right; }
int port_rows(const GemmTile& tile) { return tile.mma_tiles * (64 * tile.pieces + tile.right); }

// What a warpgroup's threads do in one step, where that counts.
double thread_work(const Gemm& op, const GemmTile& tile, const GemmCosts& c) {
  if (!op.keeps_threads_busy()) return 0;
  const int scales = (tile.swap ? op.a : op.b).block_scaled() ? op.parts() * tile.scale_registers(op) : 0;
  return (op.widens() ? c.*op.widening().time * tile.mma_tiles : 0) +
         c.promotion_per_column * op.promotions() * sum_columns(tile) + c.hold_per_scale * scales;
}

// The time of one step in which a warpgroup only waits for its sums.
double stall_of(const Gemm& op, const GemmTile& tile, const GemmCosts& c) {
  if (op.keeps_threads_busy()) return c.unit_latency * op.promotions() * tile.mma_tiles * tile.pieces;
  const bool scaled = op.a.block_scaled() || op.b.block_scaled();
  return c.promotion * tile.mma_tiles * tile.pieces +
         (scaled ? c.scaled_promotion + c.promotion_per_scale * tile.scale_registers(op) : 0);
}

// One step of one warpgroup that has the SM to itself.
double lone_step_of(const Gemm& op, const GemmTile& tile, const GemmCosts& c, double tensor, double threads) {
  const double stall = stall_of(op, tile, c);
  if (op.keeps_threads_busy()) return threads + (tensor + stall) / tile.partials(op);
  return op.fast_accum ? 0 : tensor + stall / tile.partials(op);
}

// How long a step keeps shared memory busy, apart from filling it.
double reads_of(const Gemm& op, const GemmTile& tile, const GemmCosts& c) {
  double reads = op.fast_accum ? 0 : c.read_per_scale * op.parts() * tile.scale_registers(op);
  if (!op.keeps_threads_busy())
    reads += c.port_per_row * port_rows(tile) * op.a.bytes() + (op.a.block_scaled() ? c.block_scales : 0);
  return reads * tile.warpgroups;
}

// ptxas serializes the wgmmas of a swapped tile that stores its sums from registers with no arithmetic on
// them.
bool is_serialized(const Gemm& op, const GemmTile& tile) {
  if (op.a.scaled() || op.widens() || op.cast || op.bias || !op.epilogue.is_identity()) return false;
  return tile.swap && tile.panels == 0 && tile.split == 1;
}

int later_launches(const Gemm& op, const GemmTile& tile) {
  return !op.cast || tile.casts(op) ? 0 : op.groups == Gemm::Groups::stacked ? 2 : 1;
}

// Inputs with an element for each result.
double inputs_of(const Gemm& op, const GemmTile& tile, const GemmCosts& c) {
  double per_column = 0;
  for (int slot = Formula::kFirstInput; const Operand& input : op.epilogue.inputs) {
    const bool held = slot++ == tile.held_input(op);
    if (input.with_rank(3).stride(1) != 0 && input.with_rank(3).stride(2) != 0)
      per_column += held ? c.held_input_per_column : c.input_per_column;
  }
  return per_column * sum_columns(tile) * tile.columns(op) / tile.n();
}

// Apart from its bytes.
double store_of(const Gemm& op, const GemmTile& tile, const GemmCosts& c) {
  if (tile.casts(op))
    return sum_columns(tile) * (tile.swap && !tile.transposes ? c.cast_down_per_column : c.cast_per_column);
  if (tile.panels == 0) return sum_columns(tile) * c.direct_store_per_column;
  return c.panel_latency +
         (tile.swap ? 0 : sum_columns(tile) * c.store_per_column * 16 / tile.panel_columns(op));
}

}  // namespace

// How a problem's tiles lie on the GPU.
struct TileModel::Work {
  double blocks;
  double fill;          // Tiles for each SM, on average.
  double tiles_per_sm;  // On the busiest one.
  double exact_waves;   // Resident blocks run in one wave.
  double waves;         // With the last counted whole.
  double rows;          // Tokens in a tile, on average.
  double last_share;    // Of the output, which the last wave writes.
  double spared;        // The share of the tile's rows that it shrinks by.

  Work(const GemmTile& tile, TileHeight height, const GemmProblem& problem)
      : blocks(problem.clusters(tile) * tile.cluster()),
        fill(blocks / (tile.cluster() * kClusters[tile.cluster()])),
        tiles_per_sm(std::ceil(fill)),
        exact_waves(fill / tile.resident),
        waves(std::ceil(exact_waves)),
        rows(real(problem.m) / std::ceil(real(problem.m) / tile.m())),
        last_share(1 / std::max(exact_waves, 1.0)),
        spared(1 - real(height.at(problem.m)) / height.most) {}
};

TileModel::TileModel(const Gemm& op, const GemmTile& tile, const GemmCosts& costs)
    : tile_(tile),
      height_(tile.height(op)),
      costs_(&costs),
      price_(is_serialized(op, tile) ? kSerializedPrice : 1),
      token_bytes_(op.a.bytes()),
      weight_bytes_(op.bytes_of_a_weight()),
      launch_(costs.launch - (op.constant_weights ? costs.early_weights : 0) +
              later_launches(op, tile) * costs.launch),
      epilogue_(costs.epilogue + store_of(op, tile, costs) + inputs_of(op, tile, costs) +
                costs.inbox_per_byte * tile.inbox_bytes()),
      rounds_(tile.panels == 0 || tile.defer ? 0 : costs.store_round * (tile.rounds(op) - 1)),
      tensor_((op.keeps_threads_busy() ? costs.busy_per_column : costs.tensor_per_column) * tile.warpgroups *
              sum_columns(tile) * token_bytes_),
      reads_(reads_of(op, tile, costs)),
      threads_(thread_work(op, tile, costs)),
      lone_step_(lone_step_of(op, tile, costs, tensor_ / tile.warpgroups, threads_)),
      overhead_(costs.step + (op.fast_accum && tile.warpgroups == 1 ? costs.lone_step : 0) +
                (tile.cluster_m * tile.cluster_n > 1 ? costs.multicast_step : 0)),
      energy_((costs.energy_per_column + (op.fast_accum ? 0 : costs.energy_of_promotion)) * tile.warpgroups *
              sum_columns(tile) * token_bytes_),
      gather_(op.sources ? kGatherPerRow * tile.m() * token_bytes_ : 0),
      small_boxes_(tile.has_small_boxes(op) ? costs.small_box * tile.n() / 8 / tile.cluster_m * op.b.bytes()
                                            : 0),
      steps_(real(ceil_div(GemmProblem(op, 1).steps(), tile.split))),
      out_bytes_(real(size_of(op.out.dtype)) * (op.accumulate ? 2 : 1) / (op.epilogue.gated ? 2 : 1)),
      cast_bytes_(op.cast && !tile.casts(op) ? 1.5 * out_bytes_ : 0) {}

double TileModel::step(double tokens, double blocks, double spared) const {
  // A warpgroup widens, multiplies and promotes in turn, and the others fill its gaps.
  if (threads_ == 0) {
    const double unread =
        costs_->port_per_row * tile_.warpgroups * sum_columns(tile_) * token_bytes_ * spared;
    return slowest(tensor_ * (1 - spared), reads_ - unread, small_boxes_, lone_step_ / blocks) + overhead_;
  }
  const double port = reads_ + costs_->fill_per_row * (tokens * token_bytes_ + weight_rows());
  return slowest(tensor_, costs_->thread_load * threads_ * tile_.warpgroups, port, gather_,
                 lone_step_ / blocks);
}

double TileModel::epilogue(const Work& work) const {
  return epilogue_ + costs_->store_per_byte * work.rows * tile_.n() * out_bytes_ / tile_.split;
}

double TileModel::on_sm(const Work& work) const {
  const GemmCosts& c = *costs_;
  const double blocks = work.tiles_per_sm / work.waves;
  // Large clusters that could each have SMs of their own are placed two to an SM all the same.
  const bool crowds = threads_ != 0 && tile_.resident == 2 && tile_.cluster() > 2 && work.tiles_per_sm == 1;
  const double math =
      (work.tiles_per_sm + (crowds ? c.crowding : 0)) * steps_ * step(work.rows, blocks, work.spared);
  const double between_tiles = (epilogue(work) + rounds_) / (tile_.teams == 1 ? 1 : 1 + c.hidden_epilogue);
  const double load = c.load_latency + c.shared_latency * (blocks - 1);
  const double latency = work.waves * steps_ * load / (tile_.stages - 1);
  return slowest(math + (work.waves - 1) * between_tiles, latency) + epilogue(work);
}

double TileModel::in_dram(const GemmProblem& problem, const Work& work) const {
  const GemmCosts& c = *costs_;
  const double reads = 1 + c.reread * (1 - 1 / real(ceil_div(problem.m, i64{tile_.m()} * tile_.cluster_m)));
  const double bytes =
      (problem.tokens() * token_bytes_ + real(problem.batches * problem.n) * weight_bytes_ * reads) *
          real(problem.k) +
      problem.tokens() * real(problem.n) * out_bytes_ * (1 - work.last_share);
  const double idle = work.tiles_per_sm - work.fill;
  double stretch = 1;
  if (work.tiles_per_sm > 1) {
    stretch += c.ragged_tail * square(idle) / work.fill;
  } else if (problem.mean_group != 0 || (tile_.resident == 1 && 2 * work.blocks > kPlannedSms)) {
    stretch += c.partial_wave * idle;  // Else the next layer's kernel starts on the idle SMs.
  }
  return bytes * c.dram_per_byte * stretch + c.exposed_epilogue * epilogue(work);
}

double TileModel::in_energy(const Work& work) const {
  const double l2_rows = work.rows * token_bytes_ / tile_.cluster_n + weight_rows() / tile_.cluster_m;
  return work.blocks * steps_ * (energy_ * (1 - work.spared) + costs_->energy_per_l2_row * l2_rows);
}

double TileModel::to_start(const Work& work) const {
  const GemmCosts& c = *costs_;
  return (tile_.cluster() > 1 ? c.cluster_launch * square(square(std::min(work.fill, 1.0))) : 0) +
         (tile_.resident == 1 ? c.lone_block : 0);
}

double TileModel::microseconds(const GemmProblem& problem) const {
  const Work work(tile_, height_, problem);
  const double energy = in_energy(work) * (problem.is_long() ? 1 : costs_->short_energy);
  // Nothing hides the last wave's stores.
  const double drain = problem.tokens() * real(problem.n) * (out_bytes_ * work.last_share + cast_bytes_);
  return launch_ + slowest(on_sm(work) + to_start(work), in_dram(problem, work), energy) +
         costs_->dram_per_byte * drain;
}

double TileModel::cost(const GemmProblem& problem) const {
  // A block that starts late then has several long tiles to catch up on. Busy threads gain more from a
  // second block than the model knows, so they pay no price.
  const bool waits_for_stragglers = !tile_.schedules_dynamically() && threads_ == 0 && steps_ >= 8 &&
                                    problem.clusters(tile_) > tile_.resident * kClusters[tile_.cluster()];
  return microseconds(problem) * price_ * (waits_for_stragglers ? kStragglerPrice : 1);
}

}  // namespace jit
