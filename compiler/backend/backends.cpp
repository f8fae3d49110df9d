#include "compiler/backend/backends.hpp"

#include <dlfcn.h>

#include <csignal>
#include <cstdlib>
#include <map>
#include <memory>

#include <fmt/format.h>
#include <nvrtc.h>
#include <jit/error.hpp>

namespace jit {
namespace {

std::vector<std::string> nvrtc_names(int max_major) {
  if (const char* named = std::getenv("KERNJIT_NVRTC"); named != nullptr && *named != 0) return {named};
  const char* home = std::getenv("CUDA_HOME");
  std::vector<std::string> names;
  for (int major = max_major; major >= kOldestCuda; --major) {
    names.push_back(fmt::format("libnvrtc.so.{}", major));
    names.push_back(
        fmt::format("{}/lib64/libnvrtc.so.{}", home != nullptr ? home : "/usr/local/cuda", major));
  }
  return names;
}

// Throughout a process's first compile, NVRTC's front end answers SIGINT and SIGTERM by exiting with status
// 0, and it then puts the program's handlers back without their flags. So the first is one that the front end
// refuses as it reads its options.
void spend_first_compile(const Nvrtc& nvrtc) {
  std::map<int, struct sigaction> handlers;
  sigset_t held;
  sigemptyset(&held);
  for (const int number : {SIGINT, SIGTERM, SIGXFSZ}) {
    sigaction(number, nullptr, &handlers[number]);
    sigaddset(&held, number);
  }
  sigset_t mask;
  pthread_sigmask(SIG_BLOCK, &held, &mask);
  try {
    nvrtc.compile({.flags = {"--minimal", "--diag-suppress=99999999"}});
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
  }
  for (const auto& [number, handler] : handlers) sigaction(number, &handler, nullptr);
  pthread_sigmask(SIG_SETMASK, &mask, nullptr);
}

}  // namespace

Nvrtc::Nvrtc(int max_major)
    : library_(nvrtc_names(max_major),
               "NVRTC is needed to compile and was not found: install the CUDA toolkit or NVIDIA's "
               "nvidia-cuda-nvrtc package, or name libnvrtc.so in KERNJIT_NVRTC") {
  KJ_SYMBOL(library_, nvrtcVersion)(&major_, &minor_);
  // NVRTC opens its builtins by bare name, and NVIDIA's Python package has no run path to find them by.
  const auto builtins = library_.folder() / fmt::format("libnvrtc-builtins.so.{}.{}", major_, minor_);
  dlopen(builtins.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (major_ > max_major)
    throw Error(fmt::format("{} is too new: CUDA {} is the limit here", version(), max_major));
  spend_first_compile(*this);
}

const Nvrtc& Nvrtc::get(int max_major) {
  if (max_major == kOldestCuda) {
    static const Nvrtc oldest(kOldestCuda);
    return oldest;
  }
  static const Nvrtc newest(kNewestCuda);
  return newest;
}

std::string Nvrtc::version() const { return fmt::format("NVRTC {}.{}", major_, minor_); }

Binary Nvrtc::compile(const Source& source) const {
  const auto check = [&](nvrtcResult result, const std::string& log = "") {
    if (result == NVRTC_SUCCESS) return;
    // An older one compiles some of the templates, so it is blamed only when it fails.
    const bool old = std::pair(major_, minor_) < std::pair(12, 8);
    throw Error(fmt::format("{}{}: {}\n{}", version(), old ? " is too old, as 12.8 or later is needed" : "",
                            KJ_SYMBOL(library_, nvrtcGetErrorString)(result), log));
  };
  std::vector<const char*> paths;
  std::vector<const char*> texts;
  for (const SourceFile& header : source.headers) {
    paths.push_back(header.path.data());
    texts.push_back(header.text.data());
  }
  std::vector<const char*> flags;
  for (const std::string& flag : source.flags) flags.push_back(flag.c_str());
  // Or NVRTC lifts the whole process's stack limit as it compiles, and a child made meanwhile inherits that.
  flags.push_back("--modify-stack-limit=false");
  // NVRTC's own cache calls cuInit, after which a forked child cannot use CUDA.
  if (std::pair(major_, minor_) >= std::pair(12, 9)) flags.push_back("--no-cache");

  nvrtcProgram program = nullptr;
  check(KJ_SYMBOL(library_, nvrtcCreateProgram)(&program, source.text.c_str(), "kernel.cu",
                                                static_cast<int>(paths.size()), texts.data(), paths.data()));
  const std::shared_ptr<nvrtcProgram> owner(&program, KJ_SYMBOL(library_, nvrtcDestroyProgram));
  const auto fetch = [&](auto get_size, auto get_bytes) {
    size_t size = 0;
    check(get_size(program, &size));
    std::string bytes(size, '\0');
    check(get_bytes(program, bytes.data()));
    return bytes;
  };

  const nvrtcResult result =
      KJ_SYMBOL(library_, nvrtcCompileProgram)(program, static_cast<int>(flags.size()), flags.data());
  std::string log =
      fetch(KJ_SYMBOL(library_, nvrtcGetProgramLogSize), KJ_SYMBOL(library_, nvrtcGetProgramLog));
  std::erase(log, '\0');  // It ends in one, or in two.
  check(result, log);
  return {fetch(KJ_SYMBOL(library_, nvrtcGetCUBINSize), KJ_SYMBOL(library_, nvrtcGetCUBIN)), log};
}

const LlvmBackend& llvm_backend() {
  static const SharedLibrary library({"libkernjit_llvm.so"},
                                     "the cpu target needs LLVM 19: install llvm-19-dev, libclang-19-dev and "
                                     "libclang-cpp19-dev, and build kernjit again");
  return *KJ_SYMBOL(library, kernjit_llvm_backend)();
}

}  // namespace jit
