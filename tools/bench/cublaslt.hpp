#pragma once

#include <cstdint>
#include <vector>

#include "tools/bench/timing.hpp"
#include "tools/bench/workload.hpp"

namespace jit::tools {

enum class LtScale : std::uint8_t { tensor, row, block_1x128, block_128x128 };  // Blocks in the gemm layout.

// The workload's product by cuBLASLt, once for each algorithm that its heuristic offers. None if it has no
// kernel for the case, or if this program was built without its header.
std::vector<Step> cublaslt_rivals(const Gpu& gpu, const Workload& workload, LtScale a, LtScale b,
                                  bool fast_accum);

}  // namespace jit::tools
