#include <latch>
#include <thread>

#include <fmt/format.h>

#include "tests/kernels/quantize/fixture.hpp"
#include "tests/support/scratch.hpp"

// tools/sanitize runs these under ThreadSanitizer.
namespace jit::test {
namespace {

constexpr int kThreads = 32;
constexpr int kWidths = 8;

std::string spec_for(int width) {
  return fmt::format(
      R"({{"op": "quantize", "recipe": "te_current", "x": {{"dtype": "bf16", "shape": ["M", {}]}}, )"
      R"("dims": {{"M": [1, 100]}}}})",
      16 * width);
}

void launch_and_check(Runtime& runtime, int width, int rows) {
  const HostTensors inputs = {{"x", varied(DType::bf16, {rows, 16 * width})}};
  expect_same_bits(tools::run_kernel(runtime.get_kernel(spec_for(width)), inputs),
                   reference::quantize({preset("te_current")}, inputs));
}

class Threads : public OnEachTarget {
 protected:
  Options options() const {
    return {.target = GetParam(), .cache_dir = scratch_ / "cache", .record = scratch_ / "recorded.json"};
  }

  template <class Work>
  static void all_at_once(Work work) {
    std::latch start(kThreads);
    std::vector<std::jthread> threads(kThreads);
    for (int i = 0; i < kThreads; ++i) {
      threads[i] = std::jthread([&, i] {
        start.arrive_and_wait();
        EXPECT_NO_THROW(work(i));
      });
    }
  }

  Scratch scratch_;
};

TEST_P(Threads, AskForAndLaunchTheSameAndDifferentKernels) {
  Runtime runtime(options());
  all_at_once([&](int thread) {
    for (int round = 0; round < kWidths; ++round) {
      launch_and_check(runtime, 1 + (thread + round) % kWidths, 1 + 3 * thread);
      launch_and_check(runtime, 1, 1 + thread);
      EXPECT_LE(runtime.counters().compiles, kWidths);
    }
  });
  EXPECT_EQ(runtime.counters().compiles, kWidths);
  EXPECT_EQ(Manifest::read(options().record).items.size(), kWidths);
}

TEST_P(Threads, WarmUpAndLaunchThroughRuntimesThatShareACache) {
  Runtime runtimes[] = {Runtime(options()), Runtime(options())};
  const Manifest manifest =
      Manifest::parse(fmt::format(R"({{"kernels": [{}, {}]}})", spec_for(1), spec_for(2)));
  all_at_once([&](int thread) {
    Runtime& runtime = runtimes[thread % 2];
    if (thread % 3 == 0) {
      EXPECT_EQ(runtime.warmup(manifest).failed, 0);
    }
    launch_and_check(runtime, 1 + thread / 2 % 2, 1 + thread);
  });
  EXPECT_EQ(runtimes[0].counters().compiles + runtimes[1].counters().compiles, 2);
}

KJ_TEST_ON_EACH_TARGET(Threads);

}  // namespace
}  // namespace jit::test
