#pragma once

#include <string>
#include <string_view>

namespace jit {

// What ptxas reports of one kernel.
struct Resources {
  int registers = 0;
  int static_shared_bytes = 0;
  int stack_bytes = 0;  // Spills, and arrays that could not stay in registers.
};

Resources resources_of(std::string_view log, const std::string& symbol);

}  // namespace jit
