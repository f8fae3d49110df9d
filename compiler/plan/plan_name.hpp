#pragma once

#include <string>
#include <string_view>

namespace jit {

// A plan's name less `stages=N`. A ring gets all the stages that fit beside the other settings, so their
// number changes with a kernel's use of shared memory. What is left identifies the plan in every release.
std::string chosen_settings(std::string_view name);

}  // namespace jit
