#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "tools/kernjit/bench/suite.hpp"

namespace jit::tools {

struct BenchCommand {
  std::vector<std::string> suites;
  std::uint64_t seed = 1;
  GemmList gemms;
  std::filesystem::path json, csv, chart;
  bool manifest = false;
  int operator()(const Options& options) const;
};

struct TuneCommand {
  std::vector<std::filesystem::path> files;
  std::filesystem::path out;
  size_t candidates = 12;
  bool verbose = false;
  int operator()(const Options& options) const;
};

struct CalibrateCommand {
  std::filesystem::path timings, costs;
  std::uint64_t seed = 0;
  bool refit = false, missing = false;
  int operator()(const Options& options) const;
};

// Refuses, before any long work, a file that could not be written afterwards.
void check_writable(const std::filesystem::path& file);
void write_text(const std::filesystem::path& file, const std::string& text);

}  // namespace jit::tools
