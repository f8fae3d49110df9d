#pragma once

#include <string>
#include <vector>

#include "tools/kernjit/manifest/config.hpp"
#include "tools/kernjit/manifest/serving.hpp"

namespace jit::tools {

// What a model's manifest leaves out, and then what it assumes.
std::vector<std::string> notes_on(const Config& config, const Serving& serving);

}  // namespace jit::tools
