#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "compiler/emit/templates.hpp"

namespace jit {

// What libkernjit_llvm.so offers. It is a module of its own so that only users of the cpu target need
// LLVM. All of it is thread-safe, and failures are std::runtime_error with the compiler's diagnostics.
class LlvmBackend {
 public:
  virtual ~LlvmBackend() = default;

  virtual std::string version() const = 0;

  // The triple, processor and features that compile() generates code for.
  virtual std::string host() const = 0;

  // Freestanding C++20 to an object file. Nothing is read from disk.
  virtual std::string compile(const std::string& source, const std::vector<SourceFile>& headers,
                              const std::vector<std::string>& flags) const = 0;

  // Links an object file into this process for good, and returns the address of each symbol.
  virtual std::vector<void*> load(std::string_view object, const std::vector<std::string>& symbols) const = 0;
};

}  // namespace jit

extern "C" const jit::LlvmBackend* kernjit_llvm_backend();
