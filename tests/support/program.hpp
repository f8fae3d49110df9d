#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "tests/support/scratch.hpp"

namespace jit::test {

std::string read_file(const std::filesystem::path& file);
void write_file(const std::filesystem::path& file, std::string_view bytes);

struct Outcome {
  int status = 0;  // 128 plus the signal, if one ended it.
  std::string out, err;
};

// The real kernjit program, found beside the test binary. It works in a folder of its own, so arguments can
// be bare file names. Its cache is "cache" in there, and it inherits no KERNJIT_* setting but KERNJIT_NVRTC.
class Program {
 public:
  static std::filesystem::path path();

  Outcome operator()(const std::vector<std::string>& arguments) const;
  std::filesystem::path operator/(const std::filesystem::path& name) const { return folder_ / name; }

  // Variables to add or replace. An empty value unsets one.
  std::map<std::string, std::string> environment = {{"KERNJIT_CACHE_DIR", "cache"}};
  std::filesystem::path executable = path();

 private:
  Scratch folder_;
};

}  // namespace jit::test
