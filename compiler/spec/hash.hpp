#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace jit {

// 32 hex digits of XXH3-128. The fields' lengths count too, so no text can move across a boundary.
std::string hash_of(const std::vector<std::string_view>& fields);

}  // namespace jit
