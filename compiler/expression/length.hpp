#pragma once

#include "compiler/expression/expression.hpp"

namespace jit {

// Whether a GPU kernel should hold only a few copies of it. A short one is inlined for each of a thread's
// elements, and the compiler's time grows faster than the code.
bool is_long(const Expression& expression);

}  // namespace jit
