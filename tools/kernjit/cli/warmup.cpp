#include <chrono>

#include "runtime/launch/driver.hpp"
#include "runtime/loading/loader.hpp"
#include "tools/kernjit/cli/commands.hpp"
#include "tools/kernjit/cli/shared.hpp"

namespace jit::tools {
namespace {

template <class Step>
double seconds_for(const Step& step) {
  const auto start = std::chrono::steady_clock::now();
  step();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

}  // namespace

int WarmupCommand::operator()(Options options) const {
  Manifest manifest;
  WarmupSeconds seconds{.warmup = seconds_for([&] { manifest = read_manifests(files); })};
  const bool bad_input = !manifest.errors.empty();
  BatchReport report{
      .kernels = manifest.errors.size(), .failed = manifest.errors.size(), .errors = manifest.errors};

  // With nothing readable, a missing driver is not what the user needs to hear of.
  if (!bad_input || !manifest.items.empty()) {
    options.target = target;
    seconds.context = seconds_for([&] {
      if (resolve_target(target) != Target::cpu) cuda::current_context();
    });
    seconds.warmup +=
        seconds_for([&] { report = Runtime(options).warmup(manifest, {jobs, progress_line("loading")}); });
  }
  return conclude(report, bad_input, json, seconds);
}

}  // namespace jit::tools
