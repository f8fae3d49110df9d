#pragma once

#include <optional>
#include <string>
#include <vector>

#include "compiler/ops/gemm/gemm.hpp"
#include "templates/gemm/tile_height.hpp"

namespace jit {

constexpr int kSharedPerSm = 228 << 10;  // Of which each block leaves 1 KB to the system.

// The constants of one GPU kernel. templates/gemm/cuda/gemm_sums.cuh and gemm_wgmma.cuh explain the terms.
struct GemmTile {
  bool swap = false;
  int right = 0;       // Rows of the right operand.
  int mma_tiles = 1;   // Of 64 left rows, in each warpgroup.
  int warpgroups = 1;  // In a team.
  int teams = 1;
  int pieces = 1;           // Of the right operand, promoted one after the other.
  int cluster_m = 1;        // Blocks that share the weights by multicast.
  int cluster_n = 1;        // Blocks that share the tokens.
  int split = 1;            // Blocks that share K.
  int resident = 1;         // Blocks that fit on an SM. With two, the next kernel can start beside this one.
  int panels = 0;           // Buffers for stores by TMA; with none, stores go straight from registers.
  bool defer = false;       // The last round of panels waits in registers.
  bool transposes = false;  // It is swapped, and casts to FP8 by way of shared memory.
  int stages = 0;

  int left() const { return 64 * mma_tiles * warpgroups; }
  int m() const { return swap ? right : left(); }
  int n() const { return swap ? left() : right; }
  int cluster() const { return cluster_m * cluster_n * split; }
  int consumers() const { return teams * warpgroups; }
  // From a counter, by a third warp beside the producers, for which two resident blocks lack the registers.
  bool schedules_dynamically() const { return split == 1 && resident == 1; }
  int columns(const Gemm& op) const { return op.epilogue.gated ? n() / 2 : n(); }  // Of the output.

  // A swapped tile shrinks at launch by up to so many eights of rows, so that the tiles share M evenly. One
  // binary then fits a range of M closely.
  int spare_eights(const Gemm& op) const;
  TileHeight height(const Gemm& op) const { return {m(), m() - 8 * spare_eights(op), cluster_m}; }

  // Where gate and up are a part each, the rows of one that a TMA box holds. See gemm_wgmma_load.cuh.
  int paired_box_rows() const { return swap ? 8 : n() / 2; }
  bool has_small_boxes(const Gemm& op) const { return op.paired() && swap && !op.b.packed; }
  int weight_warps(const Gemm& op) const { return has_small_boxes(op) && resident == 1 ? 2 : 1; }
  int gather_warps(const Gemm& op) const;
  // Whether its warpgroups take turns at the tensor cores. That pays only where they both widen a step and
  // scale each of many tokens.
  bool takes_turns(const Gemm& op) const {
    return op.b.packed && op.a.block_scaled() && warpgroups > 1 && resident == 1 && right >= 48;
  }
  // The last steps of a tile, which its first warpgroup takes ahead of its second.
  int stagger_steps(const Gemm& op) const;

  // Whether it writes the FP8 output of a recipe.
  bool casts(const Gemm& op) const;
  // Whether it is also narrower than the run of columns that has one scale in an FP8 output.
  bool shares_runs(const Gemm& op) const;

  // One box of stores, and the warps that fill it. Where K is split, a block has only some warps' sums.
  int panel_warps() const { return swap && split == 1 ? 4 : 1; }
  int panel_rows() const { return !swap ? 16 : right > 128 && right % 16 == 0 ? right / 2 : right; }
  int panel_columns(const Gemm& op) const;
  int panel_bytes(const Gemm& op) const { return panel_rows() * panel_columns(op) * size_of(op.out.dtype); }
  int panels_in_tile(const Gemm& op) const;  // For those warps.
  int rounds(const Gemm& op) const;          // Through the panels, for one tile.
  int inbox_bytes() const;
  // In a stage.
  int left_bytes(const Gemm& op) const;
  int right_bytes(const Gemm& op) const { return right * Gemm::kDepth * (swap ? op.a : op.b).bytes(); }
  // Sets of registers for sums that await promotion.
  int partials(const Gemm& op) const;
  // Whether a promoting warpgroup reads the next step's scales under this step's products.
  bool reads_ahead(const Gemm& op) const;
  bool pairs_steps(const Gemm& op) const;  // Whether the promoting loop is unrolled by two.

  // Rows of the tile that are sure to share one block scale.
  int scale_span(const Gemm& op, bool of_b) const;
  int scales(const Gemm& op, bool of_b) const;  // For one part of a step.
  int scale_registers(const Gemm& op) const;    // For the right operand.
  int registers(const Gemm& op) const;
  // Whether the consumers need more than their share, which the producers then give up.
  bool moves_registers(const Gemm& op) const;
  int registers_after_move() const { return consumers() == 2 ? 232 : 160; }
  int producer_registers_after_move() const { return consumers() == 2 ? 40 : 32; }
  bool has_registers(const Gemm& op) const;
  // The slot of the epilogue's input that is loaded whole into registers, or 0. See gemm_held_input.cuh.
  int held_input(const Gemm& op) const;
  bool holds_early(const Gemm& op) const;   // Ahead of the mainloop.
  bool holds_eights(const Gemm& op) const;  // It is loaded 16 bytes at a time.
  int shared_bytes(const Gemm& op) const;
  std::string name() const;
};

// The sizes that a plan is scored for. Named ones other than M take a typical value.
struct GemmProblem {
  i64 batches, m, n, k;   // m is per batch or group.
  double mean_group = 0;  // Rows, where the groups differ in size.

  std::vector<i64> parts_n;  // Of the parts of b, if seams divide n.

  GemmProblem(const Gemm& op, i64 rows);
  i64 steps() const { return ceil_div(k, Gemm::kDepth); }
  double tokens() const;  // Rows, in all batches or groups.
  // Over about 100 µs, and so bound by the GPU's power.
  static bool is_long(double flops);
  bool is_long() const { return is_long(2 * tokens() * static_cast<double>(n) * static_cast<double>(k)); }
  // n, with each part of b padded to whole tiles.
  i64 covered_n(int tile_n) const;
  // Of work, on average.
  double clusters(const GemmTile& tile) const;
};

// Why TMA cannot read the operands, with the remedy. Empty if it can.
std::vector<std::string> tma_obstacles(const Gemm& op);

// The legal wgmma tiles, in three stages: a block's work, its cluster, and its use of shared memory. The last
// lists the tiles with the most panels first, and a deferred one before its plain twin.
std::vector<GemmTile> wgmma_shapes(const Gemm& op);
std::vector<GemmTile> in_clusters(const Gemm& op, GemmTile tile);
std::vector<GemmTile> completions(const Gemm& op, GemmTile tile);
// Any of them, also one that the planner would never choose: tuning files may name it.
std::optional<GemmTile> wgmma_tile_named(const Gemm& op, std::string_view name);

// Those that the planner chooses among, and whether one makes sense for a number of rows. Some always do.
std::vector<GemmTile> offered_tiles(const Gemm& op);
bool suits(const GemmTile& tile, const GemmProblem& problem);

GemmTile mma_tile(const Gemm& op, const GemmProblem& problem);

Plan cpu_plan(const Gemm& op);
Plan mma_plan(const Gemm& op, Target target, const GemmTile& tile);
Plan wgmma_plan(const Gemm& op, const GemmTile& tile);

}  // namespace jit
