#pragma once

#include <cstdio>
#include <string>

namespace jit {

// A line on stderr, in one write so that ranks do not mix theirs. It throws nothing if stderr is full.
inline void say(const std::string& message) { std::fputs(("kernjit: " + message + '\n').c_str(), stderr); }

}  // namespace jit
