#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

#include <fmt/format.h>

#include "compiler/ops/quantize/quantize.hpp"

namespace jit {
namespace {

using Block = ScaleGrid::Block;
using Output = Quantize::Output;

constexpr int kPack = 8;        // Elements that a thread moves at once; see templates/base/cuda/pack.cuh.
constexpr int kPartials = 256;  // Maxima in the workspace, for a scale that covers the tensor.
constexpr int kTile = 128;
constexpr i64 kFewRows = 512;  // Up to here latency counts for more than bandwidth.

// How quantize_blocks spreads a block over threads.
struct Spread {
  int group = 1;  // Threads per block of x.
  int held = 1;   // Packs per thread and round.
  int threads = 1;
};

// How quantize_tiles is launched.
struct TileShape {
  int stack = 1;  // Tiles, one below the other, that are numbered before those to their right.
  int threads = 256;
};

// A division of each padded matrix into rectangles.
struct Regions {
  Extent rows, cols;    // Of one.
  Extent down, across;  // How many.
};

// Kernels see x at rank 4, and `turned` (transposed) where that puts its contiguous axis last.
class Planner {
 public:
  Planner(const Quantize& op, Target target)
      : op_(op), grid_(op.recipe.grid), target_(target), cpu_(target == Target::cpu) {}

  std::vector<Candidate> candidates(RowRange rows) const {
    if (cpu_ || op_.outputs.empty()) return {{"blocks", 0, [*this] { return build({}, {}); }}};
    std::vector<Candidate> candidates;
    const auto in_blocks =
        std::ranges::find_if(op_.outputs, [&](const Output& out) { return !in_tiles(out); });
    if (in_blocks == op_.outputs.end()) return tile_candidates(rows);
    const Regions blocks = blocks_of(in_blocks->transposed);
    const auto packs = (blocks.rows * ceil_div(blocks.cols, kPack)).constant();
    for (const Spread& spread : spreads(packs)) {
      candidates.push_back(
          {fmt::format("blocks group={} held={} threads={}", spread.group, spread.held, spread.threads),
           cost(spread, packs, rows), [=, *this] { return build(spread, {}); }});
    }
    return candidates;
  }

 private:
  std::vector<Candidate> tile_candidates(RowRange rows) const {
    // Tiles that a stack has past the matrix's end cost a thread block each, so short matrices get none.
    const i64 height = padded(column_major()).extent(-2).constant().value_or(column_major() ? 0 : rows.max);
    const double best_stack = height > kFewRows ? 4 : 1;
    std::vector<Candidate> candidates;
    for (const int stack : {1, 2, 4, 8, 16, 32}) {
      if (stack > 1 && grid_.block == Block::row) break;
      for (const int threads : {256, 512}) {
        candidates.push_back({fmt::format("tiles stack={} threads={}", stack, threads),
                              std::abs(std::log2(stack / best_stack)) + (threads == 256 ? 0 : 0.5),
                              [=, *this] { return build({}, {stack, threads}); }});
      }
    }
    return candidates;
  }

  bool holds_rows() const { return op_.norm || op_.in_place; }
  // The lanes that share a scale within a held row; 0 if the row has one.
  int run_lanes() const {
    return holds_rows() && grid_.block == Block::tile ? static_cast<int>(grid_.cols / kPack) : 0;
  }
  bool loads_more() const { return op_.prologue.gated || !op_.prologue.inputs.empty(); }
  bool per_tensor() const { return grid_.block == Block::tensor; }
  bool scans_first() const { return op_.workspace_bytes() != 0 || op_.outputs.empty(); }
  bool groups_rows() const { return op_.k_ends && op_.outputs.size() > 1; }
  // Of x as a kernel sees it, or -1. On the CPU q has a launch of its own, which groups of rows do not
  // concern.
  int grouped_axis(bool turned) const {
    if (!op_.k_ends || (groups_rows() && cpu_ && !turned)) return -1;
    return static_cast<int>(groups_rows() == turned);
  }
  bool column_major() const {
    return !op_.norm && !groups_rows() && op_.x.rank() > 1 && op_.x.stride(-1) != 1 && op_.x.stride(-2) == 1;
  }
  bool flips(const Output& output) const { return output.transposed != column_major(); }

  // An output that runs across x's memory order needs the tile kernel, and takes the other one along.
  bool in_tiles(const Output& output) const {
    if (cpu_) return false;
    if (grid_.block == Block::row) return flips(output);
    const bool fits = kTile % grid_.rows == 0 && kTile % grid_.cols == 0 && grid_.cols >= kPack;
    return (per_tensor() || fits) &&
           std::ranges::any_of(op_.outputs, [&](const Output& out) { return flips(out); });
  }

  static Operand oriented(const Operand& operand, bool turned) {
    return turned ? operand.with_rank(4).transposed() : operand.with_rank(4);
  }
  Operand padded(bool turned) const {
    if (groups_rows() && grouped_axis(turned) >= 0) return oriented(op_.outputs[1].q, !turned);
    return oriented(op_.outputs.empty() ? op_.x : op_.outputs[0].q, turned);
  }

  Regions tiling(bool turned, i64 rows, i64 cols) const {
    return {rows, cols, ceil_div(padded(turned).extent(-2), rows), ceil_div(padded(turned).extent(-1), cols)};
  }

  Extent count(const Regions& regions) const {
    return padded(false).extent(0) * padded(false).extent(1) * regions.down * regions.across;
  }

  Regions blocks_of(bool turned) const {
    const Extent cols = padded(turned).extent(-1);
    if (grid_.block == Block::row || holds_rows()) return {1, cols, padded(turned).extent(-2), 1};
    return grid_.block == Block::tile ? tiling(turned, grid_.rows, grid_.cols) : pieces(turned);
  }

  // With one scale for the tensor, regions are just pieces of work.
  Regions pieces(bool turned) const {
    const Extent cols = padded(turned).extent(-1);
    const i64 longest = cpu_ ? 4096 : 512;
    const size_t run = std::clamp<i64>(cols.constant().value_or(longest), kPack, longest);
    return tiling(turned, 1, static_cast<i64>(std::bit_ceil(run)));
  }

  std::vector<Spread> spreads(std::optional<i64> packs) const {
    // 32 registers, or half as many where as much again is loaded beside them.
    const int most_held = (loads_more() || op_.norm ? 8 : 16) / size_of(op_.x.dtype);
    std::vector<Spread> result;
    for (int group = 1; packs && group <= 1024; group *= 2) {
      const i64 held = std::max<i64>(ceil_div(*packs, group), 1);
      if (held > most_held || group < run_lanes() ||
          (group > std::max(run_lanes(), 1) && group >= 2 * *packs))
        continue;
      for (const int threads : {128, 256, 512, 1024}) {
        if (threads == group || (threads > group && threads <= 256))
          result.push_back({group, static_cast<int>(held), threads});
      }
    }
    // Too long for registers, or of a length that is named.
    if (result.empty()) result = {{packs ? 1024 : 256, std::min(most_held, 4), packs ? 1024 : 256}};
    return result;
  }

  double cost(const Spread& spread, std::optional<i64> packs, RowRange rows) const {
    // Bytes in each thread over 8. A norm's two reductions cost more with more warps.
    const double best_load = op_.norm || (rows.max > kFewRows && !loads_more()) ? 8 : 4;
    const double best_held = best_load / size_of(op_.x.dtype);
    const bool splits_lines = spread.group < std::min<i64>(8, packs.value_or(8));
    const double best_threads = rows.max <= kFewRows ? 128 : 256;
    return std::abs(std::log2(spread.held / best_held)) + (splits_lines ? 4 : 0) +
           std::abs(std::log2(spread.threads / best_threads)) / 8;
  }

  // Accesses are no wider than this, so that none straddles two blocks.
  int block_width() const {
    return grid_.block == Block::tile ? static_cast<int>(std::gcd(grid_.cols, kPack)) : kPack;
  }
  int store_width(const Operand& q) const { return std::gcd(q.vector_width(op_.dims), block_width()); }
  Extent up_offset() const { return op_.x.extent(-1) * op_.x.stride(-1); }
  int load_width(bool turned) const {
    // A count or a group could end anywhere in a vector.
    if ((turned && op_.row_counts) || grouped_axis(turned) == 1) return 1;
    const i64 up = op_.prologue.gated ? up_offset().known_divisor(op_.dims) : 0;
    return std::gcd(oriented(op_.x, turned).vector_width(op_.dims),
                    static_cast<int>(std::gcd(block_width(), up)));
  }

  member::Inputs inputs(bool turned) const {
    member::Inputs result;
    for (const Operand& input : op_.prologue.inputs) {
      const Operand view = oriented(input, turned);
      result.push_back({view, std::gcd(view.vector_width(op_.dims), load_width(turned))});
    }
    return result;
  }

  // What every kernel needs: the recipe, x, and its division into regions (templates/quantize/quantize.hpp).
  Launch begin(std::string_view kernel, bool turned, const Regions& regions) const {
    const bool writes_scale =
        std::ranges::any_of(op_.outputs, [](const Output& out) { return out.scale.access == Access::write; });
    Launch launch{.file = template_file("quantize", kernel, target_),
                  .work = count(regions),
                  .runs_when_empty = per_tensor() && writes_scale};
    op_.describe_scaling(launch);
    launch.constant("kPartials", scans_first() ? kPartials : 0);
    launch.constant("kTranspose", op_.outputs.size() > 1);
    launch.constant("kCountedAxis", op_.row_counts ? static_cast<int>(turned) : -1);
    launch.constant("kSkipsUncounted", op_.skips_uncounted);
    launch.constant("kGroupedAxis", grouped_axis(turned));
    launch.constant("kBatchesFirst", groups_rows() && op_.x.rank() > 2 && op_.x.stride(-3) == 0);
    launch.constant("kLoadWidth", load_width(turned));
    launch.constant("kHasPrologue", !op_.prologue.is_identity());
    launch.formula(op_.prologue, inputs(turned));
    launch.view("x", oriented(op_.x, turned));
    if (op_.prologue.gated) launch.extent("up_offset", up_offset());
    if (op_.row_counts) launch.view("row_counts", op_.row_counts->with_rank(2));
    if (op_.k_ends) launch.view("k_ends", *op_.k_ends);
    launch.extent("padded_rows", padded(turned).extent(-2));
    launch.extent("padded_cols", padded(turned).extent(-1));
    launch.extent("region_rows", regions.rows);
    launch.extent("region_cols", regions.cols);
    launch.extent("regions_down", regions.down);
    launch.extent("regions_across", regions.across);
    launch.extent("regions", launch.work);
    return launch;
  }

  Launch spread_over(std::string_view kernel, bool turned, const Regions& regions,
                     const Spread& spread) const {
    Launch launch = begin(kernel, turned, regions);
    launch.threads = spread.threads;
    launch.work = ceil_div(launch.work, spread.threads / spread.group);
    launch.constant("kGroup", spread.group);
    launch.constant("kHeld", spread.held);
    return launch;
  }

  Launch amax_launch() const {
    const Regions regions = pieces(column_major());
    const i64 packs = regions.cols.constant().value() / kPack;
    const int held = static_cast<int>(std::min<i64>(packs, 4));
    const Spread spread{static_cast<int>(packs) / held, held, 512};
    Launch launch = spread_over("quantize_amax", column_major(), regions, cpu_ ? Spread() : spread);
    launch.work = kPartials;
    return launch;
  }

  Launch blocks_launch(const Output& output, const Spread& spread) const {
    Launch launch = spread_over(holds_rows() ? "quantize_rows" : "quantize_blocks", output.transposed,
                                blocks_of(output.transposed), spread);
    launch.constant("kStoreWidth", store_width(output.q));
    launch.view("q", output.q.with_rank(4));
    if (!per_tensor() && op_.casts()) launch.view("scale", grid_.view(output.scale, 4));
    if (holds_rows()) {
      launch.constant("kRunLanes", run_lanes());
      launch.constant("kHasNorm", op_.norm.has_value());
      launch.constant("kInPlace", op_.in_place);
    }
    if (op_.norm) add_norm(launch, *op_.norm);
    return launch;
  }

  void add_norm(Launch& launch, const Quantize::Norm& norm) const {
    launch.type("Weight", norm.weight.dtype);
    launch.constant("kEps", norm.eps);
    launch.constant("kOnePlus", norm.one_plus);
    launch.constant("kWeightWidth", norm.weight.vector_width(op_.dims));
    launch.view("weight", norm.weight);
    launch.constant("kHasResidual", norm.residual.has_value());
    if (!norm.residual) return;
    launch.constant("kResidualWidth", norm.residual->vector_width(op_.dims));
    launch.view("residual", norm.residual->with_rank(4));
  }

  Launch tiles_launch(const TileShape& shape) const {
    // A strip of whole columns is narrow, so that there are enough strips for all SMs.
    const bool strips = grid_.block == Block::row;
    const i64 tile_cols = strips ? 32 : kTile;
    const i64 tile_rows = kTile * kTile / tile_cols;
    Regions regions = tiling(column_major(), tile_rows * shape.stack, tile_cols);
    if (strips) regions = {padded(column_major()).extent(-2), tile_cols, 1, regions.across};

    Launch launch = begin("quantize_tiles", column_major(), regions);
    launch.work = launch.work * shape.stack;
    launch.threads = shape.threads;
    launch.shared_bytes = kTile * kTile * size_of(op_.x.dtype);
    launch.constant("kSharedBytes", launch.shared_bytes);
    launch.constant("kStack", shape.stack);
    launch.constant("kTileRows", tile_rows);
    launch.constant("kTileCols", tile_cols);
    launch.constant("kBlockRows", grid_.rows);
    launch.constant("kBlockCols", grid_.block == Block::tile ? grid_.cols : tile_rows);
    launch.constant("kWholeColumns", strips);
    launch.constant("kHasStraight", op_.outputs.size() > 1 && !strips);
    for (const Output& output : op_.outputs) {
      if (!in_tiles(output)) continue;
      const std::string side = flips(output) ? "flipped" : "straight";
      launch.constant(flips(output) ? "kFlippedWidth" : "kStraightWidth", store_width(output.q));
      launch.view(side + "_q", output.q.with_rank(4));
      if (!per_tensor()) launch.view(side + "_scale", grid_.view(output.scale, 4));
    }
    return launch;
  }

  Plan build(const Spread& spread, const TileShape& shape) const {
    Plan plan;
    if (op_.reports_amax()) plan.launches.push_back(op_.reset_launch(target_, false));
    if (scans_first()) plan.launches.push_back(amax_launch());
    for (const Output& output : op_.outputs) {
      if (!in_tiles(output)) plan.launches.push_back(blocks_launch(output, spread));
      if (in_tiles(output) && flips(output)) plan.launches.push_back(tiles_launch(shape));
    }
    if (!cpu_) plan.slow_because = slow_because();
    return plan;
  }

  std::vector<std::string> slow_because() const {
    std::vector<std::string> reasons;
    const int load_bytes = load_width(column_major()) * size_of(op_.x.dtype);
    if (load_bytes < 16) {
      reasons.push_back(
          fmt::format("x is read {} bytes at a time: 16 need its address, strides, contiguous extent and "
                      "blocks to be multiples "
                      "of 16 bytes (\"multiple_of\" promises that of a name)",
                      load_bytes));
    }
    for (const Output& output : op_.outputs) {
      // The tile kernel looks at a named extent itself.
      const bool decided_at_launch = in_tiles(output) && flips(output) && !output.q.extent(-1).constant();
      const int store_bytes = store_width(output.q) * size_of(output.q.dtype);
      if (store_bytes < kPack && !decided_at_launch) {
        reasons.push_back(
            fmt::format("{} is written {} bytes at a time: pad its rows to a multiple of {} with {}",
                        output.q.name, store_bytes, kPack, output.transposed ? "pad_rows_to" : "pad_to"));
      }
      if (flips(output) && !in_tiles(output)) {
        reasons.push_back(
            fmt::format("x is gathered again for {}: one read needs a block whose sides divide {} and "
                        "which is {} or more wide",
                        output.q.name, kTile, kPack));
      }
    }
    return reasons;
  }

  const Quantize& op_;
  ScaleGrid grid_;
  Target target_;
  bool cpu_;
};

}  // namespace

void Quantize::describe_scaling(Launch& launch) const {
  const bool per_tensor = recipe.grid.block == Block::tensor;
  launch.type("In", x.dtype);
  launch.type("Out", recipe.format);
  launch.enumerator("kRule", "Rule", recipe.rule_enumerator());
  launch.constant("kAmaxFloor", recipe.amax_floor);
  launch.constant("kPow2", recipe.pow2);
  launch.constant("kInfToNan", recipe.inf_to_nan);
  launch.constant("kPerTensor", per_tensor);
  launch.constant("kHasScaleUb", scale_ub.has_value());
  launch.constant("kTakesAmax", amax && !reports_amax());
  launch.constant("kReportsAmax", reports_amax());
  if (scale_ub) launch.view("scale_ub", *scale_ub);
  if (multiplier) launch.view("multiplier", *multiplier);
  if (amax) launch.view("amax", *amax);
  for (const Output& output : outputs) {
    if (per_tensor) launch.view(output.transposed ? "tensor_scale_t" : "tensor_scale", output.scale);
  }
}

Launch Quantize::reset_launch(Target target, bool stores_scale) const {
  Launch launch{.file = template_file("quantize", "quantize_reset", target)};
  describe_scaling(launch);
  launch.constant("kStoresScale", stores_scale);
  return launch;
}

std::vector<Launch> Quantize::cast_launches(Target target, bool few_rows) const {
  const i64 count = rows().constant().value_or(few_rows ? 64 : 16384);
  return std::ranges::min(candidates(target, {count, count}), {}, &Candidate::cost).build().launches;
}

Extent Quantize::rows() const { return product(std::span(x.shape).first(x.rank() - 1)); }

std::vector<i64> Quantize::row_limits(Target target) const {
  return target == Target::cpu ? std::vector<i64>() : std::vector{kFewRows};
}

std::vector<Candidate> Quantize::candidates(Target target, RowRange rows) const {
  return Planner(*this, target).candidates(rows);
}

bool Quantize::couples_rows() const {
  if (recipe.grid.block == Block::tile) return recipe.grid.rows > 1;
  return recipe.grid.block == Block::tensor && recipe.scales_by_amax() && !amax;
}

size_t Quantize::workspace_bytes() const {
  return recipe.grid.block == Block::tensor && recipe.scales_by_amax() && !amax ? kPartials * sizeof(float)
                                                                                : 0;
}

}  // namespace jit
