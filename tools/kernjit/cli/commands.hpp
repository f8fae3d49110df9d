#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <jit/runtime.hpp>

#include "tools/kernjit/manifest/serving.hpp"

// The commands, apart from the parsing of their flags. Each returns the exit status.
namespace jit::tools {

inline constexpr int kFailed = 1;
inline constexpr int kBadInput = 2;

struct RunCommand {
  std::filesystem::path spec, in, out;
  std::string target;
  std::vector<std::string> binds;
  int operator()(Options options) const;
};

struct ExplainCommand {
  std::filesystem::path spec;
  std::string target;
  bool source = false;
  bool json = false;
  int operator()(Options options) const;
};

struct PrecompileCommand {
  std::vector<std::filesystem::path> files;
  std::vector<std::string> targets;
  std::string shard = "0/1";
  int jobs = 0;
  bool json = false;
  int operator()(Options options) const;
};

struct WarmupCommand {
  std::vector<std::filesystem::path> files;
  std::string target = "cuda";
  int jobs = 0;
  bool json = false;
  int operator()(Options options) const;
};

struct ManifestCommand {
  std::filesystem::path config;
  Serving serving;
  int operator()(const Options& options) const;
};

struct CacheListCommand {
  bool json = false;
  int operator()(const Options& options) const;
};

struct CacheStatsCommand {
  bool json = false;
  int operator()(const Options& options) const;
};

struct CacheVerifyCommand {
  bool json = false;
  int operator()(const Options& options) const;
};

struct CacheGcCommand {
  std::optional<std::string> max_size, max_age;
  bool json = false;
  int operator()(const Options& options) const;
};

struct CacheExportCommand {
  std::filesystem::path bundle;
  bool json = false;
  int operator()(const Options& options) const;
};

struct CacheImportCommand {
  std::vector<std::filesystem::path> bundles;
  bool json = false;
  int operator()(const Options& options) const;
};

struct DoctorCommand {
  bool json = false;
  int operator()(const Options& options) const;
};

}  // namespace jit::tools
