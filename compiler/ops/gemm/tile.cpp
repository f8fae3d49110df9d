#include "compiler/ops/gemm/tile.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include <fmt/format.h>

namespace jit {
namespace {

constexpr int kSwizzleAlign = 1024;
constexpr int kSpareEights = 3;  // Each is another copy of the main loop, and adds a sixth to a compile.
constexpr double kFlopsOfLongProduct = 1.4e11;
constexpr i64 kTypicalBatches = 16;
constexpr i64 kTypicalExtent = 4096;
constexpr i64 kTypicalGroupDepth = 1024;

// Without moving any. A quarter of an SM's 64K registers serves each fourth warp.
int even_share_of_registers(const GemmTile& tile) {
  const i64 warps = ceil_div(i64{4 * tile.consumers() + 2} * tile.resident, 4);
  return static_cast<int>(std::min<i64>(512 / warps / 8 * 8, 255));
}

int most_registers(const Gemm& op, const GemmTile& tile) {
  return tile.moves_registers(op) ? tile.registers_after_move() : even_share_of_registers(tile);
}

// For 16 bits beside each result.
int input_registers(const Gemm& op, const GemmTile& tile) {
  return tile.mma_tiles * tile.right / (op.epilogue.gated ? 8 : 4);
}

}  // namespace

// A group's rows are not known at launch. In a loop that promotes, ptxas would serialize the instructions.
int GemmTile::spare_eights(const Gemm& op) const {
  if (!swap || right < 64 || !op.fast_accum || op.widens() || op.groups != Gemm::Groups::none) return 0;
  return kSpareEights;
}

int GemmTile::gather_warps(const Gemm& op) const {
  return op.sources && schedules_dynamically() && m() >= 48 && m() % 16 == 0 ? 2 : 1;
}

// Staggering pays where a lone warpgroup keeps the tensor cores busy: with wide sums that need no promotion.
int GemmTile::stagger_steps(const Gemm& op) const {
  if (warpgroups != 2 || mma_tiles * right < 96 || !op.fast_accum || op.widens()) return 0;
  return split > 1 || shares_runs(op) || op.k_ends ? 0 : 3;
}

// Unless it transposes, a swapped tile stores single bytes, and has a run spread over its warps, which only
// a cluster can gather.
bool GemmTile::casts(const Gemm& op) const {
  if (!op.cast || !Gemm::tile_may_cast(op.cast->recipe) || !op.seams_allow_cast()) return false;
  const bool in_runs = op.cast_columns() == Gemm::kScaledColumns, by_columns = swap && !transposes;
  const int width = columns(op);
  if (by_columns && right > 32) return false;
  // Four lanes work out the scales of the runs that they hold.
  const i64 held_runs = ceil_div(right, 32 * warpgroups) * ceil_div(width, Gemm::kScaledColumns);
  if (transposes && (size_of(op.cast->x.dtype) != 2 || held_runs > 4)) return false;
  if (in_runs && width < Gemm::kScaledColumns) return teams == 1 && (width == 32 || width == 64);
  return width % op.cast_columns() == 0 && !(by_columns && in_runs);
}

bool GemmTile::shares_runs(const Gemm& op) const {
  return casts(op) && op.cast_columns() == Gemm::kScaledColumns && columns(op) < Gemm::kScaledColumns;
}

int GemmTile::panel_columns(const Gemm& op) const {
  return swap ? 16 * panel_warps() * columns(op) / n() : std::gcd(columns(op), 128 / size_of(op.out.dtype));
}

int GemmTile::panels_in_tile(const Gemm& op) const {
  return mma_tiles * (swap ? right / panel_rows() : columns(op) / panel_columns(op));
}

int GemmTile::rounds(const Gemm& op) const { return static_cast<int>(ceil_div(panels_in_tile(op), panels)); }

int GemmTile::inbox_bytes() const {
  return static_cast<int>(ceil_div(i64{4} * consumers(), split)) * (split - 1) * 16 * mma_tiles * right * 4;
}

int GemmTile::left_bytes(const Gemm& op) const {
  if (!op.b.packed) return left() * Gemm::kDepth * (swap ? op.b : op.a).bytes();
  const i64 units = left() / Packing::kUnitRows + (op.epilogue.gated ? 2 : 0);  // See PackedRuns.
  return static_cast<int>(round_up(units * op.b.packed->packing.unit_bytes(), kSwizzleAlign));
}

int GemmTile::partials(const Gemm& op) const {
  // A quarter of a step is too short to cover the wait for its own sums.
  if (pieces == 1 && op.parts() == Gemm::kMostParts && !op.widens())
    return (mma_tiles + 2) * right <= 384 ? 2 : 1;
  return right <= 192 ? pieces : 1;
}

// With three warpgroups, two keep the tensor cores busy anyway.
bool GemmTile::reads_ahead(const Gemm& op) const {
  if (op.fast_accum || op.widens() || op.parts() > 1 || warpgroups == 3) return false;
  return registers(op) + (scale_span(op, !swap) == 1 ? right / 4 + 8 : 0) <= most_registers(op, *this);
}

// An odd number of steps takes a third copy of the loop. In wider tiles than these ptxas then spills, or
// serializes the wgmmas. The more scales a thread holds, the sooner it does.
bool GemmTile::pairs_steps(const Gemm& op) const {
  if (op.parts() > 1) return false;  // A step's parts overlap already.
  const int span = scale_span(op, !swap);
  const bool has_whole_blocks = !swap && op.b.block_scaled() && span % 128 == 0;
  return mma_tiles * right <= (span == 1 ? 160 : 192) || (has_whole_blocks && teams == 1);
}

int GemmTile::scale_span(const Gemm& op, bool of_b) const {
  const Gemm::Factor& factor = of_b ? op.b : op.a;
  if (!factor.block_scaled()) return of_b ? n() : m();
  if (!of_b && op.groups == Gemm::Groups::stacked) return 1;  // A group starts at any row.
  const bool gated = of_b && op.epilogue.gated;
  const i64 up_begins = gated && !op.paired() ? op.n().known_divisor(op.dims) / 2 : 0;
  const auto span =
      static_cast<int>(std::gcd(std::gcd(of_b ? columns(op) : m(), factor.grid.rows), up_begins));
  return span % 8 != 0 ? 1 : gated ? 2 * span : span;
}

int GemmTile::scales(const Gemm& op, bool of_b) const {
  const int span = scale_span(op, of_b);
  return (of_b ? n() : m()) / span * (of_b && op.epilogue.gated && op.b.block_scaled() && span > 1 ? 2 : 1);
}

int GemmTile::scale_registers(const Gemm& op) const {
  return scale_span(op, !swap) == 1 ? right / 4 : scales(op, !swap);
}

int GemmTile::registers(const Gemm& op) const {
  const int bookkeeping = warpgroups == 3 && !op.widens() ? 26 : op.fast_accum && !defer ? 32 : 34;
  // Of four parts, the compiler loads the next one's scales early.
  const int scales = scale_registers(op) * (op.parts() == Gemm::kMostParts ? 2 : 1);
  const int unfolded = op.b.packed && op.a.scaled() ? 8 : 0;  // See PackedProduct::partial.
  const int promotion = op.fast_accum ? unfolded : partials(op) * right / pieces / 2 + scales;
  const bool outer_terms = op.bias || !op.a.block_scaled() || !op.b.block_scaled();
  const int more_scales = op.b.packed && op.a.scaled() && op.promotions() > 1 ? 8 + 4 * mma_tiles : 0;
  const int widening =
      op.widening().registers + op.widening().registers_per_mma_tile * mma_tiles + more_scales;
  return bookkeeping + widening + mma_tiles * right / 2 + promotion + (outer_terms ? 4 * mma_tiles : 0) +
         (split > 1 ? 8 : 0) + (defer ? panels * panel_bytes(op) / (128 * panel_warps()) + 4 : 0);
}

bool GemmTile::moves_registers(const Gemm& op) const {
  const bool may_move = consumers() == 2 || (consumers() == 3 && !op.widens());
  return may_move && resident == 1 && registers(op) + 32 > even_share_of_registers(*this);
}

bool GemmTile::has_registers(const Gemm& op) const { return registers(op) <= most_registers(op, *this); }

int GemmTile::held_input(const Gemm& op) const {
  const int others = 28 + 8 * static_cast<int>(op.epilogue.inputs.size());  // Addresses, and other inputs.
  if (mma_tiles * right / 2 + input_registers(op, *this) + others > most_registers(op, *this)) return 0;
  for (int slot = Formula::kFirstInput; const Operand& input : op.epilogue.inputs) {
    if (size_of(input.dtype) == 2 && op.vector_width(input) >= 2 && input.with_rank(3).stride(1) != 0)
      return slot;
    ++slot;
  }
  return 0;
}

bool GemmTile::holds_early(const Gemm& op) const {
  return held_input(op) != 0 &&
         input_registers(op, *this) <= std::min(32, most_registers(op, *this) - registers(op) - 8);
}

bool GemmTile::holds_eights(const Gemm& op) const {
  if (held_input(op) == 0 || holds_early(op) || swap || columns(op) % 32 != 0) return false;
  return op.vector_width(op.epilogue.inputs[held_input(op) - Formula::kFirstInput]) >= 8;
}

int GemmTile::shared_bytes(const Gemm& op) const {
  const auto scale_bytes = [&](bool of_b) {
    const int shift = !of_b && op.a.block_scaled() && op.groups == Gemm::Groups::stacked ? 4 : 0;
    return (of_b && op.b.has_exponents() ? 1 : op.parts()) *
           round_up(i64{4} * (scales(op, of_b) + shift), 16);
  };
  const i64 maxima = 16 + i64{8} * m() * cluster_n * (swap && !transposes ? 4 * warpgroups : 1);
  const bool exchanges = cluster_n > 1 && shares_runs(op);  // The mma kernel has no cluster, and never casts.
  i64 staging = exchanges ? maxima : i64{4} * consumers() / panel_warps() * panels * panel_bytes(op);
  if (transposes) staging += 16 + i64{2} * m() * (columns(op) + 8);
  const bool scale_by_column = (swap ? op.a : op.b).grid.block == ScaleGrid::Block::row;
  const int exchange = 4 * ((scale_by_column ? right : 2) + (op.bias && !swap ? right : 2));
  const i64 stage =
      left_bytes(op) + right_bytes(op) + scale_bytes(false) + scale_bytes(true) + 16;  // Barriers.
  const int placeholders = 32;  // For the panels and the inbox, where there are none.
  return static_cast<int>(round_up(
      stages * stage + staging + inbox_bytes() + consumers() * i64{exchange + 32} + placeholders, 16));
}

std::string GemmTile::name() const {
  std::string text = fmt::format("{}x{}{}", m(), n(), swap ? " swapped" : "");
  for (const auto& [what, value] : {std::pair{"warpgroups", warpgroups},
                                    {"teams", teams},
                                    {"pieces", pieces},
                                    {"cluster_m", cluster_m},
                                    {"cluster_n", cluster_n},
                                    {"split", split},
                                    {"resident", resident},
                                    {"stages", stages}}) {
    if (value > 1) text += fmt::format(" {}={}", what, value);
  }
  if (panels > 0) text += fmt::format(" panels={}{}", panels, defer ? " deferred" : "");
  return transposes ? text + " transposing" : text;
}

GemmProblem::GemmProblem(const Gemm& op, i64 rows)
    : batches(std::max<i64>(op.batches().constant().value_or(kTypicalBatches), 1)),
      m(std::max<i64>(rows, 1)),
      n(std::max<i64>(op.n().constant().value_or(kTypicalExtent), 1)),
      k(op.k().constant().value_or(kTypicalExtent)) {
  if (op.seam_divisor() != 0) {
    for (const Gemm::WeightPart& part : op.weight_parts)
      parts_n.push_back(part.b.codes.extent(1).evaluate({}));
  }
  if (op.k_ends) k = op.k().constant() ? k / batches : kTypicalGroupDepth;
  const bool stacked = op.groups == Gemm::Groups::stacked;
  if (stacked) batches = std::min(batches, m);  // The other groups are empty.
  if (!op.expected_rows && (!stacked || batches == 1)) return;
  mean_group = static_cast<double>(m) / static_cast<double>(stacked ? batches : 1);
  if (op.expected_rows) mean_group = std::min(mean_group, static_cast<double>(*op.expected_rows));
  // Groups are uneven, so the typical one that a row falls in is larger than the mean.
  m = std::min(m, static_cast<i64>(std::ceil(1.5 * mean_group)));
}

double GemmProblem::tokens() const {
  return static_cast<double>(batches) * (mean_group != 0 ? mean_group : static_cast<double>(m));
}

bool GemmProblem::is_long(double flops) { return flops > kFlopsOfLongProduct; }

i64 GemmProblem::covered_n(int tile_n) const {
  i64 covered = parts_n.empty() ? n : 0;
  for (const i64 part_n : parts_n) covered += round_up(part_n, tile_n);
  return covered;
}

double GemmProblem::clusters(const GemmTile& tile) const {
  const int rows = tile.m() * tile.cluster_m;
  const double of_group =
      std::max(mean_group / rows + 0.5, std::min(mean_group, 1.0));  // The last is half full.
  const double down = mean_group == 0 ? static_cast<double>(ceil_div(m, rows)) : of_group;
  return down * static_cast<double>(batches * ceil_div(covered_n(tile.n()), tile.n() * tile.cluster_n));
}

}  // namespace jit
