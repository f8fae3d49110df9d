#include "tests/support/targets.hpp"

#include "compiler/backend/backends.hpp"
#include "runtime/loading/loader.hpp"

namespace jit::test {

std::string why_unavailable(const std::string& target) {
  try {
    if (resolve_target(target) == Target::cpu) llvm_backend();
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

void OnEachTarget::SetUp() {
  if (const std::string reason = why_unavailable(GetParam()); !reason.empty()) GTEST_SKIP() << reason;
}

Runtime& OnEachTarget::runtime() {
  static std::map<std::string, Runtime> runtimes;
  return runtimes.try_emplace(GetParam(), Options{.target = GetParam()}).first->second;
}

tools::HostTensors OnEachTarget::run(const std::string& spec, const tools::HostTensors& inputs,
                                     const LaunchOptions& options) {
  return tools::run_kernel(runtime().get_kernel(spec), inputs, options);
}

}  // namespace jit::test
