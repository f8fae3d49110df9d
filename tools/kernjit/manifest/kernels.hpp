#pragma once

#include <string>
#include <vector>

#include "tools/kernjit/manifest/config.hpp"
#include "tools/kernjit/manifest/serving.hpp"

namespace jit::tools {

struct ModelKernels {
  std::vector<std::string> specs;  // Each once, in the order of a forward pass.
  std::vector<std::string> notes;  // What is not covered, and what was assumed.
};

ModelKernels model_kernels(const Config& config, const Serving& serving);

}  // namespace jit::tools
