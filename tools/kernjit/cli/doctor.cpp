#include <unistd.h>

#include <fmt/format.h>
#include <jit/version.h>
#include <nlohmann/json.hpp>

#include "compiler/backend/backends.hpp"
#include "runtime/launch/driver.hpp"
#include "tools/kernjit/cli/commands.hpp"

namespace jit::tools {
namespace {

std::string describe_gpu() {
  const CUdevice device = cuda::current_device();
  return fmt::format("{}, {} SMs, target {}", cuda::device_name(device),
                     cuda::attribute(device, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
                     name_of(cuda::target_of(device)));
}

std::string describe_cache(const std::filesystem::path& folder) {
  if (folder.empty()) throw Error("none, so every start compiles: set KERNJIT_CACHE_DIR or HOME");
  std::filesystem::path existing = std::filesystem::absolute(folder);
  while (!std::filesystem::exists(existing)) existing = existing.parent_path();
  if (!std::filesystem::is_directory(existing) || access(existing.c_str(), W_OK) != 0) {
    throw Error(fmt::format("{} cannot be written, so new kernels are not kept", folder.string()));
  }
  return folder.string();
}

}  // namespace

int DoctorCommand::operator()(const Options& options) const {
  nlohmann::ordered_json report;
  const auto look = [&](const char* what, const std::function<std::string()>& describe) {
    bool found = true;
    std::string detail;
    try {
      detail = describe();
    } catch (const std::exception& error) {
      found = false;
      detail = error.what();
    }
    report[what] = {{"found", found}, {"detail", detail}};
    if (!json) fmt::print("{:<9}{:<9}{}\n", what, found ? "ok" : "lacking", detail);
  };
  look("kernjit", [] { return KERNJIT_VERSION; });
  look("driver", [] {
    return fmt::format("CUDA {}.{}", cuda::driver_version() / 1000, cuda::driver_version() % 1000 / 10);
  });
  look("gpu", describe_gpu);
  look("nvrtc", [] { return Nvrtc::get().version(); });
  look("llvm", [] { return llvm_backend().version(); });
  look("cache", [&] { return describe_cache(options.cache_dir); });
  if (json) fmt::print("{}\n", report.dump(2, ' ', false, nlohmann::json::error_handler_t::replace));
  return 0;
}

}  // namespace jit::tools
