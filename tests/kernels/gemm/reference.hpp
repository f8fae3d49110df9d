#pragma once

#include <optional>
#include <vector>

#include <jit/ops.hpp>

#include "tools/kernjit/run/run.hpp"

namespace jit::test::reference {

// The epilogues that it knows. Both are exact on small integers.
inline constexpr const char* kPlainEpilogue = "y * by_column + r - by_row";
inline constexpr const char* kGatedEpilogue = "max(gate, 2 * up) * by_column + r - by_row";

// Each code times its scale.
std::vector<double> scaled(const tools::HostTensor& codes, const tools::HostTensor& scales,
                           const ScaleSpec& spec);

// gemm as docs/gemm.md defines it, in float64 and not yet rounded. An element that is to be left alone has no
// value. Nothing here comes from templates/ or compiler/ops/gemm/.
std::vector<std::optional<double>> gemm(const GemmSpec& spec, const tools::HostTensors& inputs);

}  // namespace jit::test::reference
