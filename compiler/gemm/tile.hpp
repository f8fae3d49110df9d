#pragma once

#include <string>
#include <vector>

#include "compiler/gemm/gemm.hpp"

namespace jit {

// The constants of one GPU kernel. templates/cuda/gemm_sums.cuh and gemm_wgmma.cuh explain the terms.
struct GemmTile {
  bool swap = false;
  int right = 0;       // Rows of the right operand.
  int slabs = 1;       // Of 64 left rows, in each warpgroup.
  int warpgroups = 1;  // In a team.
  int teams = 1;
  int pieces = 1;      // Of the right operand, promoted one after the other.
  int cluster_m = 1;   // Blocks that share the weights by multicast.
  int cluster_n = 1;   // Blocks that share the tokens.
  int split = 1;       // Blocks that share K.
  int resident = 1;    // Blocks that fit on an SM. With two, the next kernel can start beside this one.
  int panels = 0;      // Of staged output in each warp; with none, stores go straight from registers.
  bool defer = false;  // The last round of panels waits in registers.
  int stages = 0;

  int left() const { return 64 * slabs * warpgroups; }
  int m() const { return swap ? right : left(); }
  int n() const { return swap ? left() : right; }
  int cluster() const { return cluster_m * cluster_n * split; }
  int consumers() const { return teams * warpgroups; }
  int columns(const Gemm& op) const { return op.swiglu ? n() / 2 : n(); }  // Of the output.
  int panel_columns(const Gemm& op) const;
  int rounds(const Gemm& op) const;  // Through the panels, for one tile.
  int inbox_bytes() const;
  // Sets of registers for sums that await promotion.
  int partials() const { return right <= 192 ? pieces : 1; }

  // Rows of the tile that are sure to share one block scale.
  int scale_span(const Gemm& op, bool of_b) const;
  int scales(const Gemm& op, bool of_b) const;  // For one step.
  int scale_registers(const Gemm& op) const;    // For the right operand.
  int registers(const Gemm& op) const;
  // Whether the consumers need more than their share, which the producers then give up.
  bool moves_registers(const Gemm& op) const;
  bool has_registers(const Gemm& op) const;
  int shared_bytes(const Gemm& op) const;
  std::string name() const;
};

// The sizes that a variant is planned for. Named ones other than M take a typical value.
struct GemmProblem {
  i64 batches, m, n, k;   // m is per batch or group.
  double mean_group = 0;  // Rows, if groups are stacked.

  GemmProblem(const Gemm& op, RowRange rows);
  i64 steps() const { return ceil_div(k, Gemm::kDepth); }
  // Of work, on average.
  double clusters(const GemmTile& tile) const;
};

// Why TMA cannot read the operands, with the remedy. Empty if it can.
std::vector<std::string> tma_obstacles(const Gemm& op);

std::vector<GemmTile> wgmma_tiles(const Gemm& op, const GemmProblem& problem);
GemmTile mma_tile(const Gemm& op, const GemmProblem& problem);

// Predicted microseconds on an H100.
double wgmma_cost(const Gemm& op, const GemmProblem& problem, const GemmTile& tile);

}  // namespace jit
