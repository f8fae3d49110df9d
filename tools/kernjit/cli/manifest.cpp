#include <cstdio>

#include <fmt/format.h>

#include "runtime/loading/record.hpp"
#include "tools/kernjit/cli/commands.hpp"
#include "tools/kernjit/manifest/kernels.hpp"

namespace jit::tools {

int ManifestCommand::operator()(const Options& /*options*/) const {
  const ModelKernels kernels = model_kernels(Config::read(config), serving);
  for (const std::string& note : kernels.notes) fmt::print(stderr, "kernjit: {}\n", note);
  fmt::print("{}", manifest_text(kernels.specs));
  return 0;
}

}  // namespace jit::tools
