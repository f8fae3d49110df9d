#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <jit/kernel.hpp>
#include <jit/spec.hpp>

namespace jit {

struct Options {
  // The settings that the KERNJIT_* variables give. A plain Options{} ignores them, and has no disk cache.
  static Options from_environment();

  // "cuda" is the current device's target. Otherwise cpu, sm_89, sm_90a, sm_100 or sm_120.
  std::string target = "cuda";
  std::filesystem::path cache_dir;
  std::vector<std::filesystem::path> cache_layers;  // Read-only.
  std::string cache_remote;                         // redis://...
  std::filesystem::path tuning;                     // A file that `kernjit tune` wrote.
  bool no_compile = false;                          // A miss is an error.
  bool log = false;                                 // A line on stderr for each hit and each compile.
  std::filesystem::path record;                     // A manifest to which get_kernel adds each new spec.
  std::uint64_t cache_max_bytes = std::uint64_t{4} << 30;
};

struct Counters {
  std::size_t hits = 0;  // Binaries that a cache supplied.
  std::size_t misses = 0;
  std::size_t compiles = 0;
  double compile_seconds = 0;
};

struct BatchOptions {
  int jobs = 0;  // Threads; 0 is one for each core.
  std::function<void(std::size_t done, std::size_t total)> progress;
  // Takes only one part of the variants, counted from 0. The parts differ in size by one at most, and do
  // not depend on the order of the specs.
  std::size_t shard = 0;
  std::size_t shards = 1;
};

// Counts of distinct variants. A spec that could not be read counts as one that failed.
struct BatchReport {
  std::size_t kernels = 0;
  std::size_t compiled = 0;
  std::size_t cached = 0;
  std::size_t failed = 0;
  std::vector<std::string> errors;
};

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
