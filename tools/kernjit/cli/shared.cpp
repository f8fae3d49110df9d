#include "tools/kernjit/cli/shared.hpp"

#include <unistd.h>

#include <set>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "runtime/loading/loader.hpp"
#include "tools/kernjit/cli/commands.hpp"

namespace jit::tools {

std::string choose_target(const std::string& asked, const std::string& without_gpu) {
  if (!asked.empty()) return asked;
  try {
    return std::string(name_of(resolve_target("cuda")));
  } catch (const Error& error) {
    fmt::print(stderr, "kernjit: using the target {}, since {}\n", without_gpu, error.what());
    return without_gpu;
  }
}

Manifest read_manifests(const std::vector<std::filesystem::path>& files) {
  Manifest all;
  for (const auto& file : files) {
    try {
      const Manifest one = Manifest::read(file);
      all.items.insert(all.items.end(), one.items.begin(), one.items.end());
      all.errors.insert(all.errors.end(), one.errors.begin(), one.errors.end());
    } catch (const InputError& error) {
      all.errors.emplace_back(error.what());
    }
  }
  return all;
}

int conclude(const BatchReport& report, bool bad_input, bool json, std::optional<WarmupSeconds> seconds) {
  std::set<std::string_view> said;  // The variants of a spec tend to fail alike.
  for (const std::string& error : report.errors) {
    if (said.insert(error).second) fmt::print(stderr, "kernjit: {}\n", error);
  }
  if (json) {
    nlohmann::ordered_json counts = {{"kernels", report.kernels},
                                     {"compiled", report.compiled},
                                     {"cached", report.cached},
                                     {"failed", report.failed}};
    if (seconds) counts.update({{"context_seconds", seconds->context}, {"warmup_seconds", seconds->warmup}});
    fmt::print("{}\n", counts.dump());
  } else {
    fmt::print("{} kernels: {} compiled, {} cached, {} failed", report.kernels, report.compiled,
               report.cached, report.failed);
    if (seconds)
      fmt::print("; {:.2f} s for the context, {:.2f} s for the warm-up", seconds->context, seconds->warmup);
    fmt::print("\n");
  }
  if (bad_input) return kBadInput;
  return report.failed == 0 ? 0 : kFailed;
}

std::function<void(size_t, size_t)> progress_line(std::string activity) {
  if (isatty(STDERR_FILENO) == 0) return {};
  return [activity = std::move(activity)](size_t done, size_t total) {
    fmt::print(stderr, "\r\033[K{}", done == total ? "" : fmt::format("{}: {} of {}", activity, done, total));
  };
}

}  // namespace jit::tools
