#pragma once

#include <span>
#include <vector>

#include <jit/spec.hpp>

#include "compiler/spec/extent.hpp"

namespace jit::tools {

// The memory of an i32 or i64 operand, such that a kernel does all of its work: uneven group sizes, full row
// counts and sequences, scattered slots and blocks within the cache, positions within the table. Groups
// follow `expected_rows`.
std::vector<i64> random_indices(const Spec& spec, const OperandInfo& operand,
                                std::span<const OperandInfo> all);

}  // namespace jit::tools
