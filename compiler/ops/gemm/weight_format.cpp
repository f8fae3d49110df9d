#include "compiler/ops/gemm/gemm.hpp"

// What the weights' format means to a main loop. Tiles and costs know formats through these alone.
namespace jit {

int Gemm::parts() const {
  const auto halves = [](const Factor& factor) {
    return factor.block_scaled() && factor.grid.cols % kDepth != 0;
  };
  return halves(a) || halves(b) ? 2 : 1;
}

Widening Gemm::widening() const { return b.packed ? b.packed->packing.format->to_fp8 : Widening(); }

int Gemm::promotions() const {
  if (fast_accum) return 0;
  return b.packed && !b.packed->packing.format->folds_into_fp8 ? b.packed->packing.step_scales() : 1;
}

double Gemm::bytes_of_a_weight() const {
  return b.packed ? b.packed->packing.unit_bytes() / double{Packing::kUnitRows * kDepth} : 1;
}

}  // namespace jit
