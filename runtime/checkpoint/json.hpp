#pragma once

#include <string>
#include <string_view>

#include "compiler/spec/node.hpp"

namespace jit {

// JSON as Python writes it, with null and NaN.
Node parse_config(std::string_view text, const std::string& source);

// Whether a key is there and is not null.
bool given(const Node& node);
// Whatever its letter case.
bool is_word(const Node& node, std::string_view word);

}  // namespace jit
