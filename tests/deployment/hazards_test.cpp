#include <fcntl.h>
#include <linux/capability.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <list>
#include <thread>

#include "cache/file.hpp"
#include "compiler/spec/node.hpp"
#include "tests/deployment/fixture.hpp"
#include "tests/support/targets.hpp"

namespace jit::test::deployment {
namespace {

using namespace std::chrono_literals;

class SharedCache : public Deployment {
 protected:
  Background& start(const std::string& file) {
    return ranks_.emplace_back(Program::path(),
                               Arguments{"precompile", kernjit / file, "--target", "sm_90a", "--json"},
                               std::map<std::string, std::string>{{"KERNJIT_CACHE_DIR", cache}});
  }

  // A process that was stopped in the middle of compiling one.json.
  Background& stopped_holder() {
    for (int attempt = 0; attempt < 20; ++attempt) {
      fs::remove_all(cache);
      Background& holder = start("one.json");
      while (holder.running() && files_in(cache, ".lock").empty()) std::this_thread::sleep_for(2ms);
      holder.signal(SIGSTOP);
      std::this_thread::sleep_for(20ms);
      if (locked() && entries().empty()) return holder;
      ranks_.pop_back();
    }
    throw std::runtime_error("no process was caught holding its lock");
  }

 private:
  bool locked() const {
    const std::vector<fs::path> locks = files_in(cache, ".lock");
    return !locks.empty() && ::flock(cache::File(locks[0], O_RDWR).fd(), LOCK_EX | LOCK_NB) != 0;
  }

  std::list<Background> ranks_;
};

TEST_F(SharedCache, C1_SixteenProcessesCompileEachKernelOnce) {
  std::vector<Background*> ranks(16);
  for (Background*& rank : ranks) rank = &start("three.json");
  long compiled = 0;
  for (const Background* rank : ranks) {
    const Outcome& outcome = rank->wait();
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    EXPECT_EQ(number(outcome, "compiled") + number(outcome, "cached"), 3);
    compiled += number(outcome, "compiled");
  }
  EXPECT_EQ(compiled, 3);
  EXPECT_EQ(number(kernjit({"cache", "verify", "--json"}), "intact"), 3);
}

TEST_F(SharedCache, C1_OtherKernelsDoNotWait) {
  stopped_holder();
  write_file(kernjit / "other.json", small_spec(64));
  const Outcome outcome = precompile("other.json");
  EXPECT_EQ(number(outcome, "compiled"), 1);
  EXPECT_EQ(outcome.err, "");
}

TEST_F(SharedCache, C2_AWaiterGoesOnWhenTheHolderIsKilled) {
  const Background& holder = stopped_holder();
  const Background& waiter = start("one.json");
  std::this_thread::sleep_for(300ms);
  EXPECT_TRUE(waiter.running());
  holder.signal(SIGKILL);
  EXPECT_EQ(number(waiter.wait(), "compiled"), 1);
  EXPECT_EQ(waiter.wait().err, "");  // It would warn had it sat out its wait.
}

// Sits idle for the 30 s that a waiter allows.
TEST_F(SharedCache, C2_AWaiterGivesUpOnAStoppedHolder) {
  const Background& holder = stopped_holder();
  const Outcome waiter = precompile("one.json");
  EXPECT_EQ(number(waiter, "compiled"), 1);
  EXPECT_TRUE(has(waiter.err, "gave up"));
  holder.signal(SIGCONT);
  EXPECT_EQ(holder.wait().status, 0);
  EXPECT_EQ(number(precompile("one.json"), "cached"), 1);
}

TEST_F(SharedCache, C8_AWarmCacheNeedsNoToolkitAndAMissSaysWhatIsLacking) {
  precompile("one.json");
  kernjit.environment.insert(
      {{"KERNJIT_NVRTC", "/nonexistent"}, {"CUDA_HOME", "/nonexistent"}, {"PATH", ""}});
  EXPECT_EQ(precompile("one.json").status, 0);
  const Outcome outcome = precompile("three.json");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_EQ(number(outcome, "cached"), 1);
  EXPECT_TRUE(has(outcome.err, "$.kernels[2]: NVRTC is needed"));
}

TEST_F(SharedCache, C20_PrecompileFailsForEachKernelThatNoCacheKeeps) {
  precompile("one.json");
  write_file(kernjit / "file", "");
  kernjit.environment["KERNJIT_CACHE_LAYERS"] = cache;
  kernjit.environment["KERNJIT_CACHE_DIR"] = kernjit / "file/cache";
  EXPECT_EQ(precompile("one.json").status, 0);
  const Outcome outcome = precompile("three.json");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_EQ(number(outcome, "cached"), 1);
  EXPECT_EQ(number(outcome, "failed"), 2);
  EXPECT_TRUE(has(outcome.err, "file/cache cannot be written"));

  const BatchReport report = Runtime({.target = "sm_90a"}).precompile(Manifest::parse(small_manifest(1)));
  EXPECT_TRUE(has(report.errors.at(0), "no cache folder is set"));
}

TEST_F(SharedCache, C13_AFolderThatOthersCanWriteIsNotUsed) {
  fs::create_directory(cache);
  fs::permissions(cache, fs::perms::all);
  precompile("one.json");
  const fs::path own = entries().at(0).parent_path();
  EXPECT_EQ(own, cache / ("user-" + std::to_string(::geteuid())));
  EXPECT_EQ(fs::status(own).permissions(), fs::perms(0755));
  EXPECT_EQ(number(precompile("one.json"), "cached"), 1);

  fs::permissions(own, fs::perms::all);
  const Outcome outcome = precompile("one.json");
  EXPECT_EQ(number(outcome, "failed"), 1);
  EXPECT_TRUE(has(outcome.err, "alone can write"));
  EXPECT_TRUE(has(kernjit({"cache", "stats"}).out, "untrusted  cache/" + own.filename().string()));
}

TEST_F(SharedCache, C13_AStrangersEntriesCountOnlyWhenNamedAsALayer) {
  precompile("one.json");
  fs::permissions(cache, fs::perms::all);
  const fs::path planted = cache / "user-61001";
  fs::rename(entries().at(0).parent_path(), planted);
  if (::chown(planted.c_str(), 61001, 61001) != 0) GTEST_SKIP() << "only root can give a folder away";
  kernjit.environment["KERNJIT_NO_COMPILE"] = "1";
  EXPECT_EQ(number(precompile("one.json"), "failed"), 1);
  kernjit.environment["KERNJIT_CACHE_LAYERS"] = planted;
  EXPECT_EQ(number(precompile("one.json"), "cached"), 1);
}

// These go through warmup, so that the bytes which were not kept are also loaded.
class BrokenCache : public OnEachTarget {
 protected:
  BrokenCache() {
    write_file(kernjit / "one.json", small_manifest(1));
    write_file(kernjit / "three.json", small_manifest(3));
  }

  Outcome warmup(const std::string& file, const std::string& shell_first = ":") {
    kernjit.executable = "/bin/sh";
    return kernjit({"-c", shell_first + R"(; exec "$0" "$@")", Program::path(), "warmup", file, "--target",
                    GetParam(), "--json"});
  }

  static void expect_one_warning(const Outcome& outcome, long compiled, std::string_view warning) {
    EXPECT_EQ(outcome.status, 0);
    EXPECT_EQ(number(outcome, "compiled"), compiled);
    EXPECT_EQ(lines_in(outcome.err), 1U) << outcome.err;
    EXPECT_TRUE(has(outcome.err, warning));
  }

  // Each name, with the time of its last change.
  std::map<fs::path, fs::file_time_type> snapshot() const {
    std::map<fs::path, fs::file_time_type> times = {{cache, fs::last_write_time(cache)}};
    for (const auto& item : fs::recursive_directory_iterator(cache)) times[item] = item.last_write_time();
    return times;
  }

  Program kernjit;
  const fs::path cache = kernjit / "cache";
};
KJ_TEST_ON_EACH_TARGET(BrokenCache);

TEST_P(BrokenCache, C4_AnEntryThatCanNeverAppearStillLoads) {
  warmup("one.json");
  const fs::path entry = files_in(cache, ".entry").at(0);
  fs::remove(entry);
  fs::create_directory(entry);
  expect_one_warning(warmup("one.json"), 1, "cannot rename");
  EXPECT_TRUE(files_in(cache, ".tmp").empty());
}

TEST_P(BrokenCache, C5_HitsWriteNothing) {
  warmup("one.json");
  const auto before = snapshot();
  EXPECT_EQ(number(warmup("one.json"), "cached"), 1);
  EXPECT_TRUE(snapshot() == before);
}

TEST_P(BrokenCache, C5_ReadOnly) {
  warmup("one.json");
  const fs::path own = files_in(cache, ".entry").at(0).parent_path();
  fs::permissions(own, fs::perms(0555));
  // Root ignores permissions. The bounding set is the thread's own, and binds what that thread starts.
  const Outcome outcome = std::async(std::launch::async, [&] {
                            ::prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE);
                            return warmup("three.json", "if test -w cache/user-*; then exit 77; fi");
                          }).get();
  fs::permissions(own, fs::perms(0755));
  if (outcome.status == 77) GTEST_SKIP() << "permissions do not bind this user";
  expect_one_warning(outcome, 2, "Permission denied");
}

TEST_P(BrokenCache, C5_Full) {
  // Writes fail past 512 bytes, in the middle of an entry.
  expect_one_warning(warmup("three.json", "trap '' XFSZ; ulimit -f 1"), 3, "cannot write");
  EXPECT_TRUE(files_in(cache, ".entry").empty());
  EXPECT_TRUE(files_in(cache, ".tmp").empty());
}

TEST_P(BrokenCache, C5_NoHome) {
  kernjit.environment = {{"HOME", ""}, {"XDG_CACHE_HOME", ""}};
  expect_one_warning(warmup("three.json"), 3, "neither KERNJIT_CACHE_DIR nor HOME is set");
  EXPECT_TRUE(files_in(kernjit / ".", ".entry").empty());
}

TEST_P(BrokenCache, C8_WarmupNeedsNoToolkit) {
  warmup("three.json");
  kernjit.environment.insert({{"KERNJIT_NVRTC", "/nonexistent"}, {"PATH", ""}});
  const Outcome outcome = warmup("three.json");
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(number(outcome, "cached"), 3);
  for (const char* key : {"context_seconds", "warmup_seconds"})
    EXPECT_TRUE(Node::parse(outcome.out)[key]) << key;
}

}  // namespace
}  // namespace jit::test::deployment
