#pragma once

#include <future>
#include <map>
#include <string>
#include <vector>

#include <gtest/gtest.h>

#include "tests/support/program.hpp"

namespace jit::test::deployment {

namespace fs = std::filesystem;
using Arguments = std::vector<std::string>;

// A spec with one variant on every target, and a different one for each width.
std::string small_spec(int width);
// A manifest of `count` of them.
std::string small_manifest(int count);

testing::AssertionResult has(const std::string& text, std::string_view part);
// Exit status 2, and `cause` on stderr.
testing::AssertionResult refused(const Outcome& outcome, std::string_view cause);
size_t lines_in(const std::string& text);
// A member of what --json printed.
long number(const Outcome& outcome, std::string_view key);
// At any depth, sorted.
std::vector<fs::path> files_in(const fs::path& folder, std::string_view extension);

// A process that runs beside the test, and is killed if it outlives this.
class Background {
 public:
  Background(const fs::path& executable, Arguments arguments,
             std::map<std::string, std::string> environment = {});
  ~Background();

  bool running() const;
  void signal(int number) const;
  const Outcome& wait() const { return outcome_.get(); }

 private:
  Program shell_;
  std::shared_future<Outcome> outcome_;
};

// Compiles for sm_90a, which takes NVRTC and no GPU. "one.json" and "three.json" hold that many kernels.
class Deployment : public testing::Test {
 protected:
  void SetUp() override;

  Outcome precompile(const std::string& file, const Arguments& more = {}) const;
  std::vector<fs::path> entries() const { return files_in(cache, ".entry"); }

  Program kernjit;
  const fs::path cache = kernjit / "cache";
};

}  // namespace jit::test::deployment
