#pragma once

#include <string>

#include "compiler/plan/members.hpp"

namespace jit {

// The definition of a static member function that issues the instruction.
std::string mma_function(std::string_view name, const member::Mma& mma);
std::string mma_function(std::string_view name, const member::MmaGroup& group);

}  // namespace jit
