#pragma once

#include "compiler/ops/gemm/costs.hpp"
#include "compiler/ops/gemm/tile.hpp"

namespace jit {

// The time of one wgmma plan, in microseconds. It keeps what does not depend on the number of rows, since a
// table asks for many.
class TileModel {
 public:
  TileModel(const Gemm& op, const GemmTile& tile, const GemmCosts& costs = kCosts);

  const GemmTile& tile() const { return tile_; }
  double microseconds(const GemmProblem& problem) const;
  // What the planner minimizes: that time, and prices for being slow on a shared GPU or compiling badly.
  double cost(const GemmProblem& problem) const;

 private:
  static constexpr GemmCosts kCosts = {};
  struct Work;

  double weight_rows() const { return tile_.n() * weight_bytes_; }  // As FP8 rows of as many bytes.
  // Blocks on one SM hide each other's stalls.
  double step(double tokens, double blocks, double spared) const;
  double epilogue(const Work& work) const;
  double on_sm(const Work& work) const;
  double in_dram(const GemmProblem& problem, const Work& work) const;
  double in_energy(const Work& work) const;
  double to_start(const Work& work) const;

  GemmTile tile_;
  TileHeight height_;
  const GemmCosts* costs_;
  double price_;  // Whatever the rows.
  double token_bytes_, weight_bytes_;
  double launch_, epilogue_, rounds_;
  double tensor_, reads_;          // Of one step on an SM.
  double threads_, lone_step_;     // Of one step of a warpgroup.
  double overhead_, energy_;       // Of one step of a block.
  double gather_, small_boxes_;    // Of one step on an SM.
  double steps_;                   // Of one block.
  double out_bytes_, cast_bytes_;  // For each sum: of the output, and of a quantize that follows.
};

}  // namespace jit
