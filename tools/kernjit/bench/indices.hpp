#pragma once

#include <span>
#include <vector>

#include <jit/spec.hpp>

#include "compiler/spec/extent.hpp"

namespace jit::tools {

// The experts that a moe's tokens choose from, with those of other ranks.
i64 count_of_ids(std::span<const OperandInfo> all);

// The memory of an i32 or i64 operand, such that a kernel does all of its work: uneven group sizes, full row
// counts and sequences, scattered slots and blocks within the cache, positions within the table. Groups
// follow `expected_rows`. Each token draws distinct experts uniformly, and only those differ by `set`.
std::vector<i64> random_indices(const Spec& spec, const OperandInfo& operand,
                                std::span<const OperandInfo> all, size_t set = 0);

}  // namespace jit::tools
