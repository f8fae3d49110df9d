#pragma once

#include <initializer_list>

#include "compiler/spec/reader.hpp"

namespace jit {

inline constexpr i64 kSlot = 128;  // See templates/base/k_groups.hpp.

// The operand "k_ends", if the spec has it. Its length is a number. It cannot go with the keys `excluded`.
std::optional<Operand> read_k_ends(SpecReader& spec, std::initializer_list<const char*> excluded);

}  // namespace jit
