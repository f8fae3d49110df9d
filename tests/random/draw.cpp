#include "tests/random/draw.hpp"

#include <algorithm>
#include <cstdio>
#include <cstdlib>

#include <gtest/gtest-spi.h>
#include <rapidcheck.h>

namespace jit::test::draw {
namespace {

struct Run {
  unsigned long seed = 0, last = 0;
  bool verbose = false;
  std::string notes;
} run;

// Empty if the property holds.
std::string failures_of(const std::function<void()>& property) {
  run.notes.clear();
  testing::TestPartResultArray results;
  {
    const testing::ScopedFakeTestPartResultReporter intercept(&results);
    try {
      property();
    } catch (const std::exception& error) {
      ADD_FAILURE() << error.what();
    }
  }
  std::string failures;
  for (int i = 0; i < results.size(); ++i)
    failures += results.GetTestPartResult(i).message() + std::string("\n");
  return failures.empty() ? "" : run.notes + failures;
}

}  // namespace

void for_each_seed(int count, int shrinks, const std::function<void()>& property) {
  run = {.last = count - 1UL};
  const char* seeds = std::getenv("KERNJIT_SEEDS");
  ASSERT_TRUE(seeds == nullptr || std::sscanf(seeds, "%lu-%lu", &run.seed, &run.last) == 2)
      << "KERNJIT_SEEDS is not FIRST-LAST";
  for (; run.seed <= run.last; ++run.seed) {
    run.verbose = seeds != nullptr;
    int tries = 0;
    const auto attempt = [&] { return tries++ > shrinks ? "" : failures_of(property); };
    const auto outcome = rc::gen::exec(attempt)(rc::Random(run.seed));
    std::string report = outcome.value();  // Each call runs the property.
    if (report.empty()) continue;

    run.verbose = false;
    if (shrinks > 0) {
      std::string smallest;
      rc::shrinkable::findLocalMin(outcome, [&](const std::string& failures) {
        if (!failures.empty()) smallest = failures;
        return !failures.empty();
      });
      report += "Shrunk:\n" + smallest;
    }
    ADD_FAILURE() << "KERNJIT_SEEDS=" << run.seed << '-' << run.seed << " fails:\n" << report;
    shrinks = 0;  // One fault often fails many seeds.
  }
}

void note(const std::string& text) {
  run.notes += text + '\n';
  if (!run.verbose) return;
  std::printf("seed %lu %s\n", run.seed, text.c_str());
  std::fflush(stdout);
}

void stop() { run.last = run.seed; }

std::int64_t between(std::int64_t low, std::int64_t high) { return *rc::gen::inRange(low, high + 1); }

std::int64_t size(std::int64_t most) {
  most = std::max<std::int64_t>(most, 1);
  // Small sizes are drawn about as often as large ones.
  const std::int64_t value = between(1, std::max<std::int64_t>(most >> one_of({6, 4, 2, 1, 0, 0}), 2));
  const std::int64_t unit = one_of({1, 1, 8, 16, 16, 64, 128});
  const std::int64_t near = (value + unit - 1) / unit * unit + one_of({0, 0, 0, 0, -1, 1});
  return near >= 1 && near <= most ? near : std::min(value, most);
}

}  // namespace jit::test::draw
