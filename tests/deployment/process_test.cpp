#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <thread>

#include <jit/jit.hpp>

#include "compiler/backend/backends.hpp"
#include "tests/deployment/fixture.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/targets.hpp"

// What a process may do while one of its threads compiles.
namespace jit::test::deployment {
namespace {

using namespace std::chrono_literals;

// Each test runs in a new process, where the compiler has made none of its globals yet.
class WhileCompiling : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (const std::string reason = why_unavailable(GetParam()); !reason.empty()) GTEST_SKIP() << reason;
    GTEST_FLAG_SET(death_test_style, "threadsafe");
  }

  static Runtime& runtime() {
    static auto* const kRuntime = new Runtime({.target = GetParam()});
    return *kRuntime;
  }

  static void compile(int width) {
    if (GetParam() == "cpu") {
      runtime().get_kernel(small_spec(width));
      return;
    }
    // This runtime has no cache, so a kernel that did compile fails for that reason alone.
    const BatchReport report = runtime().precompile(Manifest::parse(small_spec(width)));
    if (!has(report.errors.at(0), "no cache folder is set")) _exit(3);
  }

  // Returns soon after the thread has begun that many compiles.
  static std::thread start(size_t begun, int all) {
    std::thread compiler([all] {
      for (int i = 1; i <= all; ++i) compile(128 * i);
    });
    while (runtime().counters().misses < begun) std::this_thread::sleep_for(1ms);
    std::this_thread::sleep_for(20ms);
    return compiler;
  }

  // The thread gets time to trip over what the exit has destroyed, as when a driver shuts down slowly.
  static void make_the_exit_slow() {
    std::atexit([] { std::this_thread::sleep_for(500ms); });
  }
};
INSTANTIATE_TEST_SUITE_P(For, WhileCompiling, testing::Values("cpu", "sm_90a"),
                         [](const auto& info) { return info.param; });

TEST_P(WhileCompiling, C18_TheMainThreadExits) {
  const auto run = [] {
    make_the_exit_slow();
    start(1, 1000).detach();
    std::exit(7);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(7), "");
}

TEST_P(WhileCompiling, C18_AnotherThreadExits) {
  const auto run = [] {
    make_the_exit_slow();
    start(2, 1000).detach();
    std::thread([] { std::exit(7); }).join();
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(7), "");
}

TEST_P(WhileCompiling, C18_TheProgramKeepsItsSignalHandlers) {
  const auto run = [] {
    static std::atomic<bool> done = false;
    struct sigaction own{};
    own.sa_sigaction = [](int, siginfo_t*, void*) {};
    own.sa_flags = SA_SIGINFO;
    for (const int number : {SIGINT, SIGTERM}) sigaction(number, &own, nullptr);
    Nvrtc::get();
    std::thread([] {
      compile(128);
      done = true;
    }).detach();
    for (; !done; std::this_thread::sleep_for(1ms)) {
      for (const int number : {SIGINT, SIGTERM}) std::raise(number);
    }
    sigaction(SIGINT, nullptr, &own);
    _exit((own.sa_flags & (SA_SIGINFO | SA_RESTART)) == SA_SIGINFO ? 7 : 1);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(7), "");
}

TEST_P(WhileCompiling, C18_AChildCompilesTheSameKernelAndAnother) {
  const auto run = [] {
    std::thread compiler = start(1, 2);
    const pid_t child = fork();
    if (child == 0) {
      alarm(120);
      for (const int width : {128, 64}) compile(width);
      _exit(0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    compiler.join();
    _exit(status == 0 ? 7 : 1);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(7), "");
}

// Sits idle for the 5 s that an exit may stop a thread.
TEST(WhileExiting, C18_ADestructorCanStillJoinAThreadThatCompiles) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run = [] {
    static std::atomic<bool> go = false;
    static std::thread worker([] {
      while (!go) std::this_thread::sleep_for(1ms);
      Spec::parse(small_spec(128));
    });
    std::atexit([] {
      go = true;
      worker.join();
    });
    alarm(120);
    std::exit(7);
  };
  EXPECT_EXIT(run(), testing::ExitedWithCode(7), "");
}

TEST_F(Deployment, C18_AnExceptionFromTheProgressCallbackEndsABatch) {
  Runtime runtime({.target = "sm_90a"});
  const BatchOptions options{2, [](size_t, size_t) { throw Error("enough"); }};
  EXPECT_TRUE(
      refuses<Error>([&] { runtime.precompile(Manifest::parse(small_manifest(9)), options); }, "enough"));
  EXPECT_LE(runtime.counters().compiles, 3U);
}

TEST_F(Deployment, C18_AFullStandardOutputFailsEveryCommand) {
  write_file(kernjit / "spec.json", small_spec(128));
  write_file(kernjit / "config.json", R"({"model_type": "gemma3"})");
  kernjit.executable = "/bin/sh";
  for (const std::string command :
       {"--help", "--version", "doctor", "explain spec.json --source", "manifest config.json --recipe block",
        "precompile spec.json", "cache list", "cache stats --json", "cache verify", "cache export all.kjb",
        "cache import all.kjb", "cache gc", "bench --suite bmm --manifest"}) {
    const Outcome outcome = kernjit({"-c", R"(exec "$0" )" + command + " >/dev/full", Program::path()});
    EXPECT_EQ(outcome.status, 1) << command;
    EXPECT_TRUE(has(outcome.err, "cannot write")) << command;
  }
}

}  // namespace
}  // namespace jit::test::deployment
