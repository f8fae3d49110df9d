#pragma once

#include <jit/ops.hpp>

#include "tests/kernels/quantize/reference.hpp"

// moe and route as docs/moe.md defines them, in float64. Nothing here comes from templates/ or compiler/.
namespace jit::test::reference {

// Besides the default, the epilogue that it knows.
inline constexpr const char* kSquaredRelu = "relu(y) * relu(y) * gain";

// Fails the test unless each token's row is near the reference's, and zeros where it has no expert.
void expect_moe(const MoeSpec& spec, const Recipe& recipe, const tools::HostTensors& inputs,
                const HostTensor& out);

// Where values nearly tie, any order among them passes.
void expect_routed(const RouteSpec& spec, const tools::HostTensors& inputs,
                   const tools::HostTensors& outputs);

}  // namespace jit::test::reference
