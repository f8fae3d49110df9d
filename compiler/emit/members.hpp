#pragma once

#include <span>
#include <string>

#include "compiler/plan/members.hpp"

namespace jit {

// The declarations of a struct, a line for each. `has_dims` says whether it holds named dimensions.
std::string declarations(std::span<const Member> members, bool has_dims);

}  // namespace jit
