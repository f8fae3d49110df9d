#include "tools/cli/shared.hpp"

#include <unistd.h>

#include <fmt/format.h>

#include "runtime/loader.hpp"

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

std::function<void(size_t, size_t)> progress_line(std::string activity) {
  if (isatty(STDERR_FILENO) == 0) return {};
  return [activity = std::move(activity)](size_t done, size_t total) {
    fmt::print(stderr, "\r\033[K{}", done == total ? "" : fmt::format("{}: {} of {}", activity, done, total));
  };
}

}  // namespace jit::tools
