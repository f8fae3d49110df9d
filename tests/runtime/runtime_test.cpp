#include <sys/wait.h>
#include <unistd.h>

#include <latch>
#include <thread>

#include "tests/kernels/quantize/fixture.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/program.hpp"

namespace jit::test {
namespace {

using enum DType;
namespace fs = std::filesystem;

constexpr std::string_view kFixed =
    R"({"op": "quantize", "x": {"dtype": "f32", "shape": [4, 32]}, "recipe": "fbgemm_row"})";
constexpr std::string_view kFamily = R"({"op": "quantize", "recipe": "fbgemm_row",
    "x": {"dtype": "bf16", "shape": ["M", 4096]}, "dims": {"M": [1, 4000]}})";

void expect_works(const Kernel& kernel, const HostTensor& x = varied(f32, {4, 32})) {
  expect_same_bits(tools::run_kernel(kernel, {{"x", x}}),
                   reference::quantize({preset("fbgemm_row")}, {{"x", x}}));
}

// Hits, misses and compiles.
using Counts = std::array<size_t, 3>;
Counts counts_of(const Runtime& runtime) {
  const Counters counters = runtime.counters();
  return {counters.hits, counters.misses, counters.compiles};
}

class Runtimes : public OnEachTarget {
 protected:
  Options cached() const { return {.target = GetParam(), .cache_dir = scratch_ / "cache"}; }

  // As a new process would.
  static Counts start_and_run(const Options& options) {
    Runtime fresh(options);
    expect_works(fresh.get_kernel(kFixed));
    return counts_of(fresh);
  }

  Scratch scratch_;
};

TEST_P(Runtimes, LookInMemoryThenOnDiskThenCompile) {
  Runtime first(cached());
  const Kernel kernel = first.get_kernel(kFixed);
  first.get_kernel(kernel.spec().canonical());
  EXPECT_EQ(counts_of(first), (Counts{0, 1, 1}));
  EXPECT_GT(first.counters().compile_seconds, 0);
  EXPECT_EQ(start_and_run(cached()), (Counts{1, 0, 0}));
}

TEST_P(Runtimes, SpecsThatDifferInBoundsShareABinaryAndKeepTheirOwnChecks) {
  Runtime fresh(Options{.target = GetParam()});
  const auto up_to = [&](const std::string& name, std::int64_t max) {
    return fresh.get_kernel(
        QuantizeSpec{.x = {f32, {name, 32}}, .recipe = {"fbgemm_row"}, .dims = {{name, {1, max}}}});
  };
  expect_works(up_to("M", 4));
  EXPECT_TRUE(refuses([&] { expect_works(up_to("rows", 3)); }, "rows is 4: the spec allows 1 to 3"));
  EXPECT_EQ(fresh.counters().compiles, 1);
}

TEST_P(Runtimes, AKernelOutlivesItsRuntime) {
  const Kernel kernel = Runtime(cached()).get_kernel(kFamily);
  expect_works(kernel, varied(bf16, {2, 4096}));
}

TEST_P(Runtimes, ThreadsShareOneCompileAndOneHandle) {
  constexpr int kThreads = 8;
  Runtime fresh(Options{.target = GetParam()});
  std::latch start(kThreads);
  std::vector<std::jthread> threads(kThreads);
  for (int i = 0; i < kThreads; ++i) {
    threads[i] = std::jthread([&, i] {
      const HostTensor x = varied(bf16, {i + 1, 4096});
      start.arrive_and_wait();
      for (int repeat = 0; repeat < 3; ++repeat) expect_works(fresh.get_kernel(kFamily), x);
    });
  }
  threads.clear();
  EXPECT_EQ(counts_of(fresh), (Counts{0, 1, 1}));
}

TEST_P(Runtimes, C3ADamagedEntryIsAMissAndARebuild) {
  start_and_run(cached());
  fs::path entry;
  for (const auto& file : fs::recursive_directory_iterator(scratch_ / "cache")) {
    if (file.path().extension() == ".entry") entry = file;
  }
  const std::string good = read_file(entry);
  ASSERT_GT(good.size(), 100);
  std::string flipped = good;
  flipped[good.size() / 2] ^= 1;
  std::string newer = good;
  ++newer[8];  // The format follows the magic.
  for (const std::string& damaged : {std::string(), good.substr(0, good.size() / 2), flipped, newer}) {
    write_file(entry, damaged);
    EXPECT_EQ(start_and_run(cached()), (Counts{0, 1, 1}));
    EXPECT_EQ(start_and_run(cached()), (Counts{1, 0, 0}));
  }
}

TEST_P(Runtimes, C6AMovedCacheStillHits) {
  start_and_run(cached());
  const fs::path moved = scratch_ / "another place";
  fs::rename(scratch_ / "cache", moved);
  EXPECT_EQ(start_and_run({.target = GetParam(), .cache_dir = moved}), (Counts{1, 0, 0}));
  EXPECT_EQ(start_and_run({.target = GetParam(), .cache_layers = {moved}}), (Counts{1, 0, 0}));
}

TEST_P(Runtimes, C9AfterPrecompileNoRowCountCompiles) {
  Options strict = cached();
  strict.no_compile = true;
  EXPECT_TRUE(refuses<Error>([&] { start_and_run(strict); }, "KERNJIT_NO_COMPILE"));

  const BatchReport report = Runtime(cached()).precompile(Manifest::parse(kFamily));
  EXPECT_EQ(report.compiled, report.kernels);
  const Kernel kernel = Runtime(strict).get_kernel(kFamily);
  for (const std::int64_t rows : {1, 513}) expect_works(kernel, varied(bf16, {rows, 4096}));
}

KJ_TEST_ON_EACH_TARGET(Runtimes);

// The checks come before any back end, so the cpu target stands for all.
class Launches : public testing::Test {
 protected:
  void SetUp() override {
    if (const std::string reason = why_unavailable("cpu"); !reason.empty()) GTEST_SKIP() << reason;
  }

  void launch() const {
    static const Kernel kKernel = Runtime(Options{.target = "cpu"}).get_kernel(R"({"op": "quantize",
        "recipe": "te_current", "x": {"dtype": "f32", "shape": ["M", 8], "strides": ["S", 1]},
        "q": {"strides": ["P", 1]}, "dims": {"M": [0, 4], "S": {"multiple_of": 4}}})");
    kKernel.launch(arguments_, nullptr, options_);
  }

  // Makes one change to a launch that is good, and takes it back.
  template <class Part>
  void expect_refused(Part& part, std::type_identity_t<Part> changed, std::string_view message) {
    std::swap(part, changed);
    EXPECT_TRUE(refuses([&] { launch(); }, message));
    EXPECT_EQ(scale_, -1) << "written, though refused: " << message;
    std::swap(part, changed);
  }

  alignas(16) float x_data_[64] = {896};
  alignas(16) std::uint8_t q_data_[64] = {};
  alignas(16) char workspace_[4096] = {};
  float scale_ = -1;
  std::vector<Argument> arguments_ = {
      {"scale", {&scale_, f32, {1}}}, {"x", {x_data_, f32, {2, 8}}}, {"q", {q_data_, e4m3, {2, 8}}}};
  Tensor& x_ = arguments_[1].tensor;
  Tensor& q_ = arguments_[2].tensor;
  LaunchOptions options_{workspace_, sizeof workspace_};
};

TEST_F(Launches, BindNamesFromTensorsInAnyOrder) {
  x_data_[12] = -448;
  x_.strides = {12, 1};
  q_.strides = {9, 1};
  launch();
  EXPECT_EQ(scale_, 2);
  EXPECT_EQ(q_data_[0], 0x7e);
  EXPECT_EQ(q_data_[9], 0xf6);
}

TEST_F(Launches, IgnoreTheStrideOfAnAxisOfOne) {
  x_ = {x_data_, f32, {1, 8}, {-7, 1}};
  q_ = {q_data_, e4m3, {1, 8}, {0, 1}};
  launch();
  EXPECT_EQ(q_data_[0], 0x7e);
}

TEST_F(Launches, RefuseWrongNames) {
  expect_refused(arguments_[0].name, "scales", R"(no operand "scales"; did you mean "scale"?)");
  expect_refused(arguments_[0].name, "x", "x is passed twice");
  expect_refused(arguments_, {arguments_[0], arguments_[1]}, "the operand q is not passed");
}

TEST_F(Launches, K4RefuseTensorsThatDifferFromTheSpec) {
  expect_refused(x_.dtype, f16, "x is f16: the spec says f32");
  expect_refused(x_.shape, {16}, "x has shape [16]: the spec says [M, 8]");
  expect_refused(x_.shape, {2, 4}, "x has shape [2, 4]: the spec says [M, 8]");
  expect_refused(q_.shape, {3, 8}, "q has shape [3, 8]: the spec says [M, 8], here [2, 8]");
  expect_refused(x_.shape, {5, 8}, "M is 5: the spec allows 0 to 4");
  expect_refused(x_.shape, {-1, 8}, "M is -1");
  expect_refused(x_.strides, {8}, "x has 1 strides for 2 dimensions");
  expect_refused(x_.strides, {16, 2}, "x has strides [16, 2]: the spec says [S, 1]");
  expect_refused(x_.strides, {10, 1}, "S is 10: the spec promises a multiple of 4");
  expect_refused(x_.strides, {-8, 1}, "S is -8");
  expect_refused(x_.strides, {1LL << 48, 1}, "x spans more than 2^48 elements");
  expect_refused(q_.strides, {7, 1}, "its elements overlap");
  expect_refused(x_.data, x_data_ + 1, "the spec promises an alignment of 16 bytes");
  expect_refused(q_.data, nullptr, "q is a null pointer");
  EXPECT_TRUE(refuses([] { return Sizes(std::vector<std::int64_t>(9)); }, "at most 8 dimensions"));
}

TEST_F(Launches, RefuseBadOptions) {
  expect_refused(options_.workspace, nullptr, "the workspace is");
  expect_refused(options_.workspace, workspace_ + 4, "aligned to 16");
  expect_refused(options_.workspace_bytes, 16, "the workspace is 16 bytes");
  expect_refused(options_.max_sms, -1, "max_sms is -1");
  EXPECT_TRUE(refuses([] { return Runtime(Options{.target = "sm_90"}); }, R"(did you mean "sm_90a"?)"));
}

TEST(Precompiling, CountsDistinctVariantsAndGoesOnPastABadSpec) {
  const Scratch scratch;
  const Manifest manifest =
      Manifest::parse(R"({"kernels": [{}, )" + std::string(kFixed) + ", " + std::string(kFixed) + "]}");
  for (const size_t cached : {0, 1}) {
    std::vector<size_t> left;
    const BatchReport report =
        Runtime(Options{.target = "sm_90a", .cache_dir = scratch.path()})
            .precompile(manifest, {2, [&](size_t done, size_t total) { left.push_back(total - done); }});
    EXPECT_EQ((std::array{report.kernels, report.compiled, report.cached, report.failed}),
              (std::array<size_t, 4>{2, 1 - cached, cached, 1}));
    EXPECT_TRUE(holds(report.errors.at(0), "$.kernels[0].op is missing"));
    EXPECT_EQ(left, std::vector<size_t>{0});
  }
}

// Compiles, forks, and has the child run a kernel. Returns 0 if all went well.
int run_in_a_child_after_compiling(const std::string& target) {
  const Scratch cache;
  if (Runtime(Options{.target = "sm_90a", .cache_dir = cache.path()})
          .precompile(Manifest::parse(kFixed))
          .compiled != 1)
    return 1;
  if (target == "cpu")
    expect_works(Runtime(Options{.target = target}).get_kernel(kFamily), varied(bf16, {64, 4096}));
  const pid_t child = fork();
  if (child == 0) {
    expect_works(Runtime(Options{.target = target}).get_kernel(kFixed));
    _exit(testing::Test::HasFailure() ? 1 : 0);
  }
  int status = 1;
  waitpid(child, &status, 0);
  return status == 0 ? 0 : 1;
}

// Not OnEachTarget, whose set-up would initialize CUDA in the process that is to fork.
class Forking : public testing::TestWithParam<std::string> {};

TEST_P(Forking, C12AChildCanRunKernelsAfterItsParentCompiled) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // A new process, where no earlier test has used the GPU.
  // That process runs these lines too and must not touch the GPU, so the program is asked.
  const std::string wanted = GetParam() == "cpu" ? "\nllvm     ok" : "\ngpu      ok";
  if (const Outcome doctor = Program()({"doctor"}); !holds(doctor.out, wanted)) GTEST_SKIP() << doctor.out;
  EXPECT_EXIT(_exit(run_in_a_child_after_compiling(GetParam())), testing::ExitedWithCode(0), "");
}

KJ_TEST_ON_EACH_TARGET(Forking);

}  // namespace
}  // namespace jit::test
