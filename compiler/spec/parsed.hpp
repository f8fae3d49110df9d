#pragma once

#include <memory>
#include <string>
#include <vector>

#include <jit/spec.hpp>

#include "compiler/spec/operand.hpp"

namespace jit {

class Op;

// The launch path keeps its arguments on the stack, in arrays of these sizes.
inline constexpr size_t kMaxOperands = 32;
inline constexpr size_t kMaxDims = 32;

struct Spec::Parsed {
  std::string op_name;
  std::shared_ptr<const Op> op;
  std::vector<Operand> operands;
  std::vector<Dim> dims;  // In the order in which the op reads them, whatever the order of the keys.

  std::string canonical;
  size_t canonical_hash = 0;  // For tables in memory.
  std::string hash;
};

// Throws an InputError if `value` breaks the dimension's bounds or its promise of divisibility.
void check_dim(const Dim& dim, i64 value);
// In the order of `known`, each checked.
std::vector<i64> dim_values(std::span<const Dim> known, const DimValues& dims);

}  // namespace jit
