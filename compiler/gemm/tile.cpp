#include "compiler/gemm/tile.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include <fmt/format.h>

namespace jit {
namespace {

constexpr int kSharedPerSm = 228 << 10;  // Of which each block leaves 1 KB to the system.
constexpr int kMostStages = 24;
constexpr int kRegistersAfterMove = 232;
constexpr i64 kTypicalBatches = 16;
constexpr i64 kTypicalExtent = 4096;
constexpr i64 kOpenRangeRows = 16384;

// Without moving any. A quarter of an SM's 64K registers serves each fourth warp.
int even_share_of_registers(const GemmTile& tile) {
  const i64 warps = ceil_div(i64{4 * tile.consumers() + 2} * tile.resident, 4);
  return static_cast<int>(std::min<i64>(512 / warps / 8 * 8, 255));
}

// Shapes of a block's work, before clusters and shared memory.
std::vector<GemmTile> shapes(const GemmProblem& problem) {
  std::vector<GemmTile> result;
  constexpr GemmTile kArrangements[] = {
      {}, {.warpgroups = 2}, {.slabs = 2, .warpgroups = 2}, {.teams = 2}, {.slabs = 2, .teams = 2}};
  for (GemmTile tile : kArrangements) {
    for (const int right : {16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256}) {
      tile.right = right;
      if (problem.m > 16 && tile.left() < std::max<i64>(2 * problem.m, 65) && right < problem.n + 16)
        result.push_back(tile);
    }
    tile.swap = true;
    tile.right = static_cast<int>(std::bit_ceil<size_t>(std::max<i64>(problem.m, 8)));
    if (tile.right <= 128 && tile.left() < problem.n + 64) result.push_back(tile);
  }
  return result;
}

std::vector<GemmTile> in_clusters(const Gemm& op, const GemmProblem& problem, const GemmTile& shape) {
  std::vector<GemmTile> result = {shape};
  const auto add = [&](int GemmTile::* count, int value) { result.emplace_back(shape).*count = value; };
  // A slice of a multicast tile must be whole groups of eight columns.
  if (problem.m > shape.m() && shape.columns(op) % 16 == 0) add(&GemmTile::cluster_m, 2);
  if (problem.n > shape.n() && shape.m() >= 64) add(&GemmTile::cluster_n, 2);

  // The order of a split sum depends on the plan, and so on M.
  if (op.batch_invariant || !op.k().constant() || shape.teams > 1) return result;
  const i64 tiles = problem.batches * ceil_div(problem.m, shape.m()) * ceil_div(problem.n, shape.n());
  for (const int split : {2, 3, 4, 5, 6, 7, 8}) {
    if (2 * i64{split} <= problem.steps() && tiles * split <= 2 * i64{kPlannedSms})
      add(&GemmTile::split, split);
  }
  return result;
}

std::vector<GemmTile> with_stores(const Gemm& op, const GemmProblem& problem, const GemmTile& tile) {
  const bool by_tma = !tile.swap && !op.accumulate && size_of(op.out.dtype) == 2 &&
                      op.out.vector_width(op.dims) == 8 && tile.panel_columns(op) >= 16;
  // Stores from registers are unrolled: past this they spill, and take over a second to compile.
  const int most_direct = by_tma ? 256 : 192;
  if ((!by_tma || op.groups != Gemm::Groups::none) && tile.slabs * tile.right > most_direct) return {};
  if (!by_tma) return {tile};

  std::vector<GemmTile> result;
  const int whole_tile = tile.slabs * tile.columns(op) / tile.panel_columns(op);
  const bool again = problem.clusters(tile) * tile.cluster() > kPlannedSms * tile.resident * tile.teams;
  for (const int rounds : {1, 2, 4}) {
    const auto panels = static_cast<int>(ceil_div(whole_tile, rounds));
    if (rounds > 1 && (panels == result.back().panels || tile.slabs * tile.right < 64 * rounds)) continue;
    result.emplace_back(tile).panels = panels;
    // A deferred round leaves from within the next mainloop, which must have a step.
    result.back().defer = rounds > 1 && again && op.fast_accum && op.k().constant().value_or(0) > 0 &&
                          tile.teams == 1 && tile.split == 1;
  }
  return result;
}

bool has_registers(const Gemm& op, const GemmTile& tile) {
  return tile.registers(op) <=
         (tile.moves_registers(op) ? kRegistersAfterMove : even_share_of_registers(tile));
}

// Gives the tile all the stages that fit, and says whether that is enough.
bool fill_with_stages(const Gemm& op, GemmTile& tile) {
  const int room = kSharedPerSm / tile.resident - 1024;
  tile.stages = std::min(kMostStages, room / ((tile.left() + tile.right) * Gemm::kDepth));
  while (tile.stages >= 3 && tile.shared_bytes(op) > room) --tile.stages;
  return tile.stages >= 3;
}

}  // namespace

int GemmTile::panel_columns(const Gemm& op) const { return std::gcd(columns(op), 64); }

int GemmTile::rounds(const Gemm& op) const {
  return static_cast<int>(ceil_div(slabs * columns(op) / panel_columns(op), panels));
}

int GemmTile::inbox_bytes() const {
  return static_cast<int>(ceil_div(i64{4} * consumers(), split)) * (split - 1) * 16 * slabs * right * 4;
}

int GemmTile::scale_span(const Gemm& op, bool of_b) const {
  const Gemm::Factor& factor = of_b ? op.b : op.a;
  if (!factor.block_scaled()) return of_b ? n() : m();
  if (!of_b && op.groups == Gemm::Groups::stacked) return 1;  // A group starts at any row.
  const bool gated = of_b && op.swiglu;
  const i64 up_begins = gated ? op.n().known_divisor(op.dims) / 2 : 0;
  const auto span =
      static_cast<int>(std::gcd(std::gcd(of_b ? columns(op) : m(), factor.grid.rows), up_begins));
  return span % 8 != 0 ? 1 : gated ? 2 * span : span;
}

int GemmTile::scales(const Gemm& op, bool of_b) const {
  const int span = scale_span(op, of_b);
  return (of_b ? n() : m()) / span * (of_b && op.swiglu && op.b.block_scaled() && span > 1 ? 2 : 1);
}

int GemmTile::registers(const Gemm& op) const {
  constexpr int kBookkeeping = 34;
  const int promotion =
      op.fast_accum ? 0 : right / 2 + (scale_span(op, !swap) == 1 ? right / 4 : scales(op, !swap));
  const bool outer_terms = op.bias || !op.a.block_scaled() || !op.b.block_scaled();
  return kBookkeeping + slabs * right / 2 + promotion + (outer_terms ? 4 * slabs : 0) + (split > 1 ? 8 : 0) +
         (defer ? panels * panel_columns(op) / 4 + 4 : 0);
}

bool GemmTile::moves_registers(const Gemm& op) const {
  return consumers() == 2 && resident == 1 && registers(op) + 32 > even_share_of_registers(*this);
}

int GemmTile::shared_bytes(const Gemm& op) const {
  const auto scale_bytes = [&](bool of_b) {
    const int shift = !of_b && op.a.block_scaled() && op.groups == Gemm::Groups::stacked ? 4 : 0;
    return round_up(i64{4} * (scales(op, of_b) + shift), 16);
  };
  const i64 staging = i64{4} * consumers() * panels * 16 * panel_columns(op) * 2;
  const bool scale_by_column = (swap ? op.a : op.b).grid.block == ScaleGrid::Block::row;
  const int exchange = 4 * ((scale_by_column ? right : 2) + (op.bias && !swap ? right : 2));
  const i64 stage =
      (left() + right) * i64{Gemm::kDepth} + scale_bytes(false) + scale_bytes(true) + 16;  // Barriers.
  const int placeholders = 32;  // For the panels and the inbox, where there are none.
  return static_cast<int>(round_up(
      stages * stage + staging + inbox_bytes() + consumers() * i64{exchange + 32} + placeholders, 16));
}

std::string GemmTile::name() const {
  std::string text = fmt::format("{}x{}{}", m(), n(), swap ? " swapped" : "");
  for (const auto& [what, value] : {std::pair{"warpgroups", warpgroups},
                                    {"teams", teams},
                                    {"cluster_m", cluster_m},
                                    {"cluster_n", cluster_n},
                                    {"split", split},
                                    {"resident", resident},
                                    {"stages", stages}}) {
    if (value > 1) text += fmt::format(" {}={}", what, value);
  }
  if (panels > 0) text += fmt::format(" panels={}{}", panels, defer ? " deferred" : "");
  return text;
}

GemmProblem::GemmProblem(const Gemm& op, RowRange rows)
    : batches(std::max<i64>(op.batches().constant().value_or(kTypicalBatches), 1)),
      m(std::max<i64>(rows.max > kMaxElements ? std::max(rows.min, kOpenRangeRows) : rows.max, 1)),
      n(std::max<i64>(op.n().constant().value_or(kTypicalExtent), 1)),
      k(op.k().constant().value_or(kTypicalExtent)) {
  if (op.groups != Gemm::Groups::stacked || batches == 1) return;
  // Groups are uneven, so the typical one that a row falls in is larger than the mean.
  mean_group = static_cast<double>(m) / static_cast<double>(batches);
  m = ceil_div(m * 3, batches * 2);
}

double GemmProblem::clusters(const GemmTile& tile) const {
  const int rows = tile.m() * tile.cluster_m;
  const double of_group =
      std::max(mean_group / rows + 0.5, std::min(mean_group, 1.0));  // The last is half full.
  const double down = mean_group == 0 ? static_cast<double>(ceil_div(m, rows)) : of_group;
  return down * static_cast<double>(batches * ceil_div(n, tile.n() * tile.cluster_n));
}

std::vector<std::string> tma_obstacles(const Gemm& op) {
  std::vector<std::string> obstacles;
  for (const Operand* codes : {&op.a.codes, &op.b.codes}) {
    const auto add = [&](const std::string& what) {
      obstacles.push_back(fmt::format("TMA cannot read {}: {}", codes->name, what));
    };
    if (codes->stride(2) != 1) {
      add("K is not its contiguous axis; quantize it with \"transpose\": true");
      continue;
    }
    if (codes->align < 16) add(fmt::format("it is aligned to {} bytes, not 16", codes->align));
    if (codes->stride(1) == 0) add("its rows have a stride of 0");
    for (const int axis : {1, 0}) {
      const Extent& stride = codes->stride(axis);
      if (stride.known_divisor(op.dims) % 16 == 0 || (axis == 0 && codes->extent(0) == 1)) continue;
      add(fmt::format("its {} stride {} is no multiple of 16; {}", axis == 1 ? "row" : "batch",
                      stride.text(op.dims),
                      stride.constant() ? fmt::format("pad it to {} (quantize does with \"pad_to\": 16)",
                                                      round_up(*stride.constant(), 16))
                                        : "promise that with \"multiple_of\": 16"));
      break;
    }
  }
  if (op.swiglu && op.n().known_divisor(op.dims) % 16 != 0) {
    obstacles.push_back(fmt::format("TMA cannot pair gate and up: the {} rows of b are no multiple of 16",
                                    op.n().text(op.dims)));
  }
  return obstacles;
}

std::vector<GemmTile> wgmma_tiles(const Gemm& op, const GemmProblem& problem) {
  std::vector<GemmTile> tiles;
  for (const GemmTile& shape : shapes(problem)) {
    for (GemmTile tile : in_clusters(op, problem, shape)) {
      for (const int resident : {1, 2}) {
        tile.resident = resident;
        for (GemmTile whole : with_stores(op, problem, tile)) {
          if (!has_registers(op, whole)) whole.defer = false;
          if (has_registers(op, whole) && fill_with_stages(op, whole)) tiles.push_back(whole);
        }
      }
    }
  }
  return tiles;
}

// Two of either fit in the 100 KB of an sm_89 or sm_120.
GemmTile mma_tile(const Gemm& op, const GemmProblem& problem) {
  if (problem.m <= 32) return {.swap = true, .right = problem.m <= 16 ? 16 : 32, .resident = 2, .stages = 3};
  // Beside block scales or a bias, two slabs spill.
  const bool lean = !op.a.block_scaled() && !op.b.block_scaled() && !op.bias;
  return {.right = 64, .slabs = problem.m > 64 && lean ? 2 : 1, .resident = 2, .stages = 2};
}

}  // namespace jit
