#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

struct CUstream_st;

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

struct BatchOptions {
  int jobs = 0;  // Threads; 0 is one for each core.
  std::function<void(std::size_t done, std::size_t total)> progress;
  // Takes only one part of the variants, counted from 0. The parts differ in size by one at most, and do
  // not depend on the order of the specs.
  std::size_t shard = 0;
  std::size_t shards = 1;
};

using Stream = CUstream_st*;  // A cudaStream_t or a CUstream.

struct LaunchOptions {
  // Kernel::workspace_bytes() of memory, aligned to 16. It needs no initialization, and launches that may
  // run at the same time must not share it.
  void* workspace = nullptr;
  std::size_t workspace_bytes = 0;
  // Leaves the other SMs to concurrent work; 0 takes all. The result does not depend on it.
  int max_sms = 0;
  // Lets the kernel start up while its predecessor on the stream finishes. Stream order holds either way.
  bool overlap = true;
};

}  // namespace jit
