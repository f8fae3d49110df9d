#pragma once

#include <string>

#include <jit/spec.hpp>

#include "compiler/plan/plan.hpp"
#include "compiler/plan/target.hpp"

namespace jit::test {

inline constexpr Target kGpuTargets[] = {Target::sm_89, Target::sm_90a, Target::sm_100, Target::sm_120};

// Compiles the chosen plan of each variant with NVRTC, which needs no GPU. The test fails on an error, a
// warning, any use of the stack, or ptxas's "Potential Performance Loss".
void expect_compiles_cleanly(const std::string& spec_json, Target target);
void expect_compiles_cleanly(const Spec& spec, const Plan& plan, Target target);

}  // namespace jit::test
