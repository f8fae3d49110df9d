#pragma once

#include <memory>
#include <string_view>

#include <jit/kernel.hpp>
#include <jit/options.hpp>
#include <jit/reports.hpp>
#include <jit/spec.hpp>

namespace jit {

// Finds or compiles kernels for one target. Thread-safe. Constructing one for a named target touches no GPU.
class Runtime {
 public:
  explicit Runtime(const Options& options = Options::from_environment());

  std::string_view target() const;
  Counters counters() const;

  // From memory, else the cache, else the compiler. A spec with several variants gets each one at the first
  // launch that needs it.
  Kernel get_kernel(const Spec& spec);
  Kernel get_kernel(std::string_view json) { return get_kernel(Spec::parse(json)); }

  // Puts every variant within the specs' bounds into the cache. Needs no GPU.
  BatchReport precompile(const Manifest& manifest, const BatchOptions& options = {});
  // Makes every such variant resident on the current device, so that no later launch compiles or loads.
  BatchReport warmup(const Manifest& manifest, const BatchOptions& options = {});

 private:
  struct State;
  Kernel kernel_for(const Spec& spec);

  std::shared_ptr<State> state_;
};

// Made from the environment at the first call.
Runtime& default_runtime();

inline Kernel get_kernel(const Spec& spec) { return default_runtime().get_kernel(spec); }
inline Kernel get_kernel(std::string_view json) { return default_runtime().get_kernel(json); }
inline BatchReport warmup(const Manifest& manifest) { return default_runtime().warmup(manifest); }

}  // namespace jit
