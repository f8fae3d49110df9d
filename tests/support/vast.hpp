#pragma once

#include "tools/kernjit/run/run.hpp"

namespace jit::test {

// For operands too large to fill or to read back. Each is zero but for its far corner, which `corners` holds
// and which lies within the last matrix. Returns those corners of the outputs.
tools::HostTensors run_in_far_corners(const Kernel& kernel, const tools::HostTensors& corners);

}  // namespace jit::test
