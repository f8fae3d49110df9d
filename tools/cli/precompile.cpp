#include <fmt/format.h>

#include "tools/cli/commands.hpp"
#include "tools/cli/shared.hpp"

namespace jit::tools {

int PrecompileCommand::operator()(Options options) const {
  Manifest manifest = read_manifests(files);
  std::vector<Runtime> runtimes;
  for (const std::string& target : targets.empty() ? std::vector{choose_target("", "sm_90a")} : targets) {
    options.target = target;
    runtimes.emplace_back(options);
  }

  const bool bad_input = !manifest.errors.empty();
  BatchReport total;
  for (Runtime& runtime : runtimes) {
    const BatchReport report =
        runtime.precompile(manifest, {jobs, progress_line(std::string(runtime.target()))});
    manifest.errors.clear();  // They are reported once, not for each target.
    for (const std::string& error : report.errors) fmt::print(stderr, "kernjit: {}\n", error);
    total.kernels += report.kernels;
    total.compiled += report.compiled;
    total.cached += report.cached;
    total.failed += report.failed;
  }
  fmt::print(fmt::runtime(json ? R"({{"kernels": {}, "compiled": {}, "cached": {}, "failed": {}}})"
                                 "\n"
                               : "{} kernels: {} compiled, {} cached, {} failed\n"),
             total.kernels, total.compiled, total.cached, total.failed);
  if (bad_input) return kBadInput;
  return total.failed == 0 ? 0 : kFailed;
}

}  // namespace jit::tools
