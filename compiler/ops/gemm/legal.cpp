#include <algorithm>

#include <fmt/format.h>

#include "compiler/ops/gemm/tile.hpp"
#include "compiler/plan/plan_name.hpp"

// Which kernels can run a product, and with which tiles.
namespace jit {
namespace {

constexpr int kMostStages = 24;
constexpr int kLargestCluster = 8;

// TMA needs rows of 32 bytes. It adds in float32 only, where it flushes subnormals as no other plan would.
bool stores_by_tma(const Gemm& op, const GemmTile& tile) {
  const int bytes = size_of(op.out.dtype);
  if (op.out.vector_width(op.dims) * bytes != 16 || tile.panel_columns(op) * bytes < 32) return false;
  if (op.seam_divisor() % tile.panel_columns(op) != 0) return false;  // TMA does not clip a panel at a seam.
  if (bytes == 4 && tile.swap) return false;
  return !op.accumulate || (bytes == 4 && op.groups == Gemm::Groups::none && !op.batch_invariant);
}

// From the most panels to none.
std::vector<GemmTile> with_stores(const Gemm& op, const GemmTile& tile) {
  if (tile.casts(op)) return {tile};
  std::vector<GemmTile> result;
  const int whole_tile = tile.panels_in_tile(op);
  // Each round is a wait, which narrow tiles cannot afford.
  for (int rounds = 1;
       stores_by_tma(op, tile) && rounds <= 5 && tile.mma_tiles * tile.right >= 32 * rounds - 16; ++rounds) {
    const auto panels = static_cast<int>(ceil_div(whole_tile, rounds));
    if (result.empty() || result.back().panels != panels) result.emplace_back(tile).panels = panels;
  }
  // Stores from registers are unrolled: past this they spill, and take over a second to compile.
  if (tile.mma_tiles * tile.right <= 192) result.push_back(tile);
  return result;
}

bool can_defer(const Gemm& op, const GemmTile& tile) {
  return tile.panels > 0 && tile.rounds(op) > 1 && op.fast_accum && !op.widens() && !op.k_ends &&
         tile.teams == 1 && tile.split == 1;
}

// Widening is barely faster than memory. A long ring delays the first stage, and the SM never catches up.
int most_stages(const Gemm& op, const GemmTile& tile) {
  if (!op.b.packed) return kMostStages;
  return std::max(5, (tile.resident == 1 ? 64 << 10 : 40 << 10) / tile.left_bytes(op));
}

// Gives the tile all the stages that fit, and says whether that is enough.
bool fill_with_stages(const Gemm& op, GemmTile& tile) {
  const int room = kSharedPerSm / tile.resident - 1024;
  tile.stages = std::min(most_stages(op, tile), room / (tile.left_bytes(op) + tile.right_bytes(op)));
  while (tile.stages >= 3 && tile.shared_bytes(op) > room) --tile.stages;
  return tile.stages >= 3;
}

}  // namespace

std::vector<std::string> tma_obstacles(const Gemm& op) {
  std::vector<std::string> obstacles;
  if (op.k() == 0) return obstacles;  // Nothing is read.
  std::vector<const Operand*> operands = {&op.a.codes};
  if (!op.b.packed) {  // Plain bulk copies load those.
    if (op.weight_parts.empty()) operands.push_back(&op.b.codes);
    for (const Gemm::WeightPart& part : op.weight_parts) operands.push_back(&part.b.codes);
  }
  for (const Operand* codes : operands) {
    const auto add = [&](const std::string& what) {
      obstacles.push_back(fmt::format("TMA cannot read {}: {}", codes->name, what));
    };
    if (codes->stride(2) != 1) {
      add(std::string("K is not its contiguous axis; ") +
          (size_of(codes->dtype) == 1 ? R"(quantize it with "transpose": true)" : "copy it"));
      continue;
    }
    if (codes->align < 16) add(fmt::format("it is aligned to {} bytes, not 16", codes->align));
    if (codes->stride(1) == 0) add("its rows have a stride of 0");
    const int grain = 16 / size_of(codes->dtype);
    for (const int axis : {1, 0}) {
      const Extent& stride = codes->stride(axis);
      if (stride.known_divisor(op.dims) % grain == 0 || (axis == 0 && codes->extent(0) == 1)) continue;
      const char* how = grain == 16 ? R"( (quantize does with "pad_to": 16))" : "";
      add(fmt::format("its {} stride {} is no multiple of {}; {}", axis == 1 ? "row" : "batch",
                      stride.text(op.dims), grain,
                      stride.constant()
                          ? fmt::format("pad it to {}{}", round_up(*stride.constant(), grain), how)
                          : fmt::format(R"(promise that with "multiple_of": {})", grain)));
      break;
    }
  }
  if (op.epilogue.gated && !op.paired() && !op.b.packed && op.n().known_divisor(op.dims) % 16 != 0) {
    obstacles.push_back(fmt::format("TMA cannot pair gate and up: the {} rows of b are no multiple of 16",
                                    op.n().text(op.dims)));
  }
  return obstacles;
}

std::vector<GemmTile> wgmma_shapes(const Gemm& op) {
  constexpr GemmTile kArrangements[] = {{},
                                        {.warpgroups = 2},
                                        {.mma_tiles = 2, .warpgroups = 2},
                                        {.teams = 2},
                                        {.mma_tiles = 2, .teams = 2},
                                        {.warpgroups = 3}};
  std::vector<GemmTile> result;
  for (GemmTile tile : kArrangements) {
    for (const bool swap : {false, true}) {
      tile.swap = swap;
      const int grain = swap ? 8 : 16;  // Stores need 16 columns.
      for (tile.right = grain; tile.right <= 256; tile.right += grain) {
        result.push_back(tile);
        if (!op.fast_accum && tile.right % 16 == 0 && tile.right >= 64) result.emplace_back(tile).pieces = 2;
        if (op.widens() && tile.right > 32) result.emplace_back(tile).transposes = true;
      }
    }
  }
  std::erase_if(result, [&](const GemmTile& tile) {
    const bool cannot_cast = (op.casts_itself() || tile.transposes) && !tile.casts(op);
    // Widening hides under another warpgroup's products, which
    // teams that take turns would prevent, and each piece would repeat it.
    const bool cannot_widen = op.widens() && (!tile.swap || tile.teams > 1 || tile.pieces > 1);
    // A third warpgroup only pays by hiding widening or promotion, and its 192 rows cannot be cast.
    const bool third_is_useless = tile.warpgroups == 3 && ((op.fast_accum && !op.widens()) || op.cast);
    return cannot_cast || cannot_widen || third_is_useless || !tile.has_registers(op);
  });
  return result;
}

std::vector<GemmTile> in_clusters(const Gemm& op, GemmTile tile) {
  // The order of a split sum depends on the plan, and so on M.
  const int most_parts =
      op.batch_invariant || op.k_ends || tile.teams > 1 || tile.transposes ? 1 : kLargestCluster;
  std::vector<GemmTile> result;
  if (tile.shares_runs(op)) tile.cluster_n = Gemm::kScaledColumns / tile.columns(op);
  for (tile.split = 1; tile.split <= most_parts && tile.cluster() <= kLargestCluster; ++tile.split) {
    result.push_back(tile);
    if (tile.split > 2 || tile.shares_runs(op)) continue;
    if (!op.b.packed) result.emplace_back(tile).cluster_m = 2;
    if (op.sources) continue;  // Only TMA can multicast.
    result.emplace_back(tile).cluster_n = 2;
    if (tile.split == 1) result.emplace_back(tile).cluster_n = 4;
  }
  return result;
}

std::vector<GemmTile> completions(const Gemm& op, GemmTile tile) {
  std::vector<GemmTile> result;
  for (tile.resident = 1; tile.resident <= 2 && tile.has_registers(op); ++tile.resident) {
    for (GemmTile whole : with_stores(op, tile)) {
      if (!fill_with_stages(op, whole)) continue;
      GemmTile deferred = whole;
      deferred.defer = true;
      if (can_defer(op, whole) && deferred.has_registers(op)) result.push_back(deferred);
      result.push_back(whole);
    }
  }
  return result;
}

std::optional<GemmTile> wgmma_tile_named(const Gemm& op, std::string_view name) {
  const std::string wanted = chosen_settings(name);
  const std::string_view size = name.substr(0, name.find(' '));
  for (const GemmTile& shape : wgmma_shapes(op)) {
    if (size != fmt::format("{}x{}", shape.m(), shape.n())) continue;
    for (const GemmTile& tile : in_clusters(op, shape)) {
      for (const GemmTile& whole : completions(op, tile)) {
        if (chosen_settings(whole.name()) == wanted) return whole;
      }
    }
  }
  return std::nullopt;
}

// Two of either fit in the 100 KB of an sm_89 or sm_120.
GemmTile mma_tile(const Gemm& op, const GemmProblem& problem) {
  if (problem.m <= 32) return {.swap = true, .right = problem.m <= 16 ? 16 : 32, .resident = 2, .stages = 3};
  // Beside block scales or a bias, two MMA tiles spill.
  const bool lean = !op.a.block_scaled() && !op.b.block_scaled() && !op.bias;
  return {.right = 64, .mma_tiles = problem.m > 64 && lean ? 2 : 1, .resident = 2, .stages = 2};
}

}  // namespace jit
