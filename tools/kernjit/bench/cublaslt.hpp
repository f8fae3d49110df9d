#pragma once

#include <cstdint>
#include <vector>

#include "tools/kernjit/bench/timing.hpp"

namespace jit::tools {

enum class LtScale : std::uint8_t { tensor, row, block_1x128, block_128x128 };  // Blocks in the gemm layout.

// An operand of one set, by the name that a gemm spec gives it.
using LtOperands = std::function<Tensor(std::string_view name, size_t set)>;

// Their product by cuBLASLt, once for each algorithm that its heuristic offers. None if it has no
// kernel for the case, or if this program was built without its header. It is added to a float32 `out`.
std::vector<Step> cublaslt_rivals(const Gpu& gpu, const LtOperands& operands, LtScale a, LtScale b,
                                  bool fast_accum);

}  // namespace jit::tools
