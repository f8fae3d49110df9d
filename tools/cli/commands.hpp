#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <jit/runtime.hpp>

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
  int jobs = 0;
  bool json = false;
  int operator()(Options options) const;
};

struct DoctorCommand {
  bool json = false;
  int operator()(const Options& options) const;
};

}  // namespace jit::tools
