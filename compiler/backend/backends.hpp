#pragma once

#include <string>

#include "compiler/backend/llvm/backend.hpp"
#include "compiler/backend/shared_library.hpp"
#include "compiler/emit/emit.hpp"

namespace jit {

// The CUDA major versions whose cubins and NVRTC are known.
inline constexpr int kOldestCuda = 12;
inline constexpr int kNewestCuda = 13;

struct Binary {
  std::string code;
  std::string log;  // With ptxas's report of registers and spills.
};

class Nvrtc {
 public:
  // The newest NVRTC up to `max_major`, or the one that KERNJIT_NVRTC names. Throws an Error if there is
  // none.
  static const Nvrtc& get(int max_major = kNewestCuda);

  int major() const { return major_; }
  std::string version() const;
  Binary compile(const Source& source) const;

 private:
  explicit Nvrtc(int max_major);

  SharedLibrary library_;
  int major_ = 0;
  int minor_ = 0;
};

// Throws an Error if the module was not built or LLVM is not installed.
const LlvmBackend& llvm_backend();

}  // namespace jit
