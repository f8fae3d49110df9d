#pragma once

#include <vector>

#include "compiler/ops/gemm/gemm.hpp"

namespace jit {

// By how much a tile's cost may fall as the rows grow, as when two tiles share what one held: a ratio.
constexpr double kMostCostDrop = 1.2;

// A wgmma tile for every number of rows, out of a few that serve them all nearly as well as the best of each.
// The entries hold the tiles' names.
std::vector<TableEntry> wgmma_table(const Gemm& op);

}  // namespace jit
