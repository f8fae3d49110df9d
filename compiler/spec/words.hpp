#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace jit {

using Words = std::vector<std::string_view>;

// From "a, b, c". The words point into `list`.
Words split_list(std::string_view list);

// The index of `typed` among lower-case `words`, whatever its letter case and the spaces round it.
std::optional<size_t> find_word(std::string_view typed, const Words& words);

// For an error message: the nearest of `words` if one is near, and the list of them.
std::string suggest(std::string_view typed, const Words& words);

}  // namespace jit
