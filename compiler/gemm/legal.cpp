#include <algorithm>
#include <bit>

#include <fmt/format.h>

#include "compiler/gemm/tile.hpp"

// Which kernels can run a product, and with which tiles.
namespace jit {
namespace {

constexpr int kSharedPerSm = 228 << 10;  // Of which each block leaves 1 KB to the system.
constexpr int kMostStages = 24;

// Shapes of a block's work, before clusters and shared memory.
std::vector<GemmTile> shapes(const Gemm& op, const GemmProblem& problem) {
  std::vector<GemmTile> result;
  constexpr GemmTile kArrangements[] = {
      {}, {.warpgroups = 2}, {.slabs = 2, .warpgroups = 2}, {.teams = 2}, {.slabs = 2, .teams = 2}};
  for (GemmTile tile : kArrangements) {
    for (const int right : {16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256}) {
      tile.right = right;
      tile.pieces = !op.fast_accum && right >= 160 ? 2 : 1;
      if (problem.m > 16 && tile.left() < std::max<i64>(2 * problem.m, 65) && right < problem.n + 16)
        result.push_back(tile);
    }
    tile.swap = true;
    tile.pieces = 1;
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
  if (!by_tma) return tile.slabs * tile.right > 192 ? std::vector<GemmTile>() : std::vector{tile};

  std::vector<GemmTile> result;
  const int whole_tile = tile.slabs * tile.columns(op) / tile.panel_columns(op);
  const bool several_waves = problem.clusters(tile) * tile.cluster() > kPlannedSms * tile.resident;
  // Each round is a wait, which narrow tiles cannot afford.
  for (int rounds = 1; rounds <= 5 && tile.slabs * tile.right >= 32 * rounds - 16; ++rounds) {
    result.emplace_back(tile).panels = static_cast<int>(ceil_div(whole_tile, rounds));
    // A deferred round leaves from within the next mainloop, which must have a step.
    result.back().defer = result.back().panels < whole_tile && several_waves && op.fast_accum &&
                          op.k().constant().value_or(0) > 0 && tile.teams == 1 && tile.split == 1;
  }
  return result;
}

// Gives the tile all the stages that fit, and says whether that is enough.
bool fill_with_stages(const Gemm& op, GemmTile& tile) {
  const int room = kSharedPerSm / tile.resident - 1024;
  tile.stages = std::min(kMostStages, room / ((tile.left() + tile.right) * Gemm::kDepth));
  while (tile.stages >= 3 && tile.shared_bytes(op) > room) --tile.stages;
  return tile.stages >= 3;
}

}  // namespace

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
  for (const GemmTile& shape : shapes(op, problem)) {
    for (GemmTile tile : in_clusters(op, problem, shape)) {
      for (const int resident : {1, 2}) {
        tile.resident = resident;
        int most_stages = 0;  // Fewer panels must earn one more, and past eight that is worth nothing.
        for (GemmTile whole : with_stores(op, problem, tile)) {
          if (!whole.has_registers(op)) whole.defer = false;
          if (!whole.has_registers(op) || !fill_with_stages(op, whole) || whole.stages <= most_stages)
            continue;
          tiles.push_back(whole);
          most_stages = whole.stages < 8 ? whole.stages : kMostStages;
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
