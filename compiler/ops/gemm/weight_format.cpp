#include <algorithm>
#include <numeric>

#include "compiler/ops/gemm/costs.hpp"
#include "compiler/ops/gemm/gemm.hpp"

// What the weights' format means to a main loop. Tiles and costs know formats through these alone.
namespace jit {

int Gemm::parts() const {
  i64 depth = kDepth;
  for (const Factor* factor : {&a, &b}) {
    if (factor->block_scaled()) depth = std::gcd(depth, factor->grid.cols);
  }
  return static_cast<int>(kDepth / depth);
}

Widening Gemm::widening() const {
  constexpr Widening kFp8To16Bits = {36, 2, &GemmCosts::fp8_to_16_bits};
  if (!b.packed) return widens() ? kFp8To16Bits : Widening();
  const PackedFormat& format = *b.packed->packing.format;
  return a.scaled() ? format.to_fp8.value() : format.to_16_bits;
}

bool Gemm::folds_scales() const {
  if (!b.packed) return !b.block_scaled() || (b.has_exponents() && a.codes.dtype == DType::bf16);
  const DType widened = a.scaled() ? b.codes.dtype : a.codes.dtype;
  const Packing& packing = b.packed->packing;
  return packing.scale_dtype == widened || std::ranges::count(packing.format->folds_into, widened) != 0;
}

int Gemm::promotions() const {
  if (fast_accum) return 0;
  return std::max(parts(), b.packed && !folds_scales() ? b.packed->packing.step_scales() : 1);
}

double Gemm::bytes_of_a_weight() const {
  return b.packed ? b.packed->packing.unit_bytes() / double{Packing::kUnitRows * kDepth} : b.bytes();
}

}  // namespace jit
