#include "tests/deployment/fixture.hpp"

#include <algorithm>
#include <csignal>

#include <jit/error.hpp>

#include "compiler/backend/backends.hpp"
#include "compiler/spec/node.hpp"

#include "runtime/loading/record.hpp"

namespace jit::test::deployment {

using namespace std::chrono_literals;

std::string small_spec(int width) {
  return R"({"op": "quantize", "recipe": "fbgemm_row", "x": {"dtype": "bf16", "shape": [4, )" +
         std::to_string(width) + "]}}";
}

std::string small_manifest(int count) {
  std::vector<std::string> specs;
  for (int i = 1; i <= count; ++i) specs.push_back(small_spec(128 * i));
  return manifest_text(specs);
}

testing::AssertionResult has(const std::string& text, std::string_view part) {
  return testing::AssertionResult(text.find(part) != text.npos) << "looked for \"" << part << "\" in:\n"
                                                                << text;
}

testing::AssertionResult refused(const Outcome& outcome, std::string_view cause) {
  if (outcome.status == 2) return has(outcome.err, cause);
  return testing::AssertionFailure() << "the status is " << outcome.status << ": " << outcome.err;
}

size_t lines_in(const std::string& text) { return std::ranges::count(text, '\n'); }

long number(const Outcome& outcome, std::string_view key) {
  return Node::parse(outcome.out, "stdout, after \"" + outcome.err + '"')[key].integer(0, kMaxElements);
}

std::vector<fs::path> files_in(const fs::path& folder, std::string_view extension) {
  std::vector<fs::path> files;
  if (!fs::exists(folder)) return files;
  for (const auto& item : fs::recursive_directory_iterator(folder)) {
    if (item.path().extension() == extension) files.push_back(item.path());
  }
  std::ranges::sort(files);
  return files;
}

Background::Background(const fs::path& executable, Arguments arguments,
                       std::map<std::string, std::string> environment) {
  shell_.executable = "/bin/sh";
  shell_.environment = std::move(environment);
  arguments.insert(arguments.begin(), {"-c", R"(echo $$ >pid && exec "$0" "$@")", executable});
  outcome_ = std::async(std::launch::async, [this, arguments] { return shell_(arguments); });
  while (running() && !read_file(shell_ / "pid").ends_with('\n')) outcome_.wait_for(1ms);
}

Background::~Background() {
  signal(SIGKILL);
  outcome_.wait();
}

bool Background::running() const { return outcome_.wait_for(0s) != std::future_status::ready; }

void Background::signal(int number) const {
  if (running()) ::kill(std::stoi(read_file(shell_ / "pid")), number);
}

void Deployment::SetUp() {
  try {
    Nvrtc::get();
  } catch (const Error& error) {
    GTEST_SKIP() << error.what();
  }
  write_file(kernjit / "one.json", small_manifest(1));
  write_file(kernjit / "three.json", small_manifest(3));
}

Outcome Deployment::precompile(const std::string& file, const Arguments& more) const {
  Arguments arguments = {"precompile", file, "--target", "sm_90a", "--json"};
  arguments.insert(arguments.end(), more.begin(), more.end());
  return kernjit(arguments);
}

}  // namespace jit::test::deployment
