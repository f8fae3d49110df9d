#include <arpa/inet.h>
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <set>
#include <thread>

#include "runtime/loading/options.hpp"
#include "runtime/loading/record.hpp"
#include "tests/deployment/fixture.hpp"
#include "tests/support/targets.hpp"

namespace jit::test::deployment {
namespace {

using namespace std::chrono_literals;

TEST_F(Deployment, ShardsAreDisjointCompleteAndEvenWhateverTheOrder) {
  std::vector<std::string> specs;
  for (const int width : {1, 2, 3, 4, 5, 6, 7, 1}) specs.push_back(small_spec(128 * width));
  std::multiset<long> sizes;
  for (const char* shard : {"0/3", "1/3", "2/3"}) {
    std::ranges::rotate(specs, specs.begin() + 3);
    write_file(kernjit / "all.json", manifest_text(specs));
    const Outcome outcome = precompile("all.json", {"--shard", shard});
    EXPECT_EQ(number(outcome, "cached"), 0);
    sizes.insert(number(outcome, "compiled"));
  }
  EXPECT_EQ(sizes, (std::multiset<long>{2, 2, 3}));
  EXPECT_EQ(number(precompile("all.json"), "cached"), 7);
  EXPECT_EQ(number(precompile("all.json", {"--shard", "7/8"}), "kernels"), 0);
}

TEST_F(Deployment, ABadShardIsRefused) {
  for (const char* shard : {"3/3", "0/0", "1", "/2", "1/2x", "1/-2", "0/99999999999999999999"}) {
    EXPECT_TRUE(refused(precompile("one.json", {"--shard", shard}), "from 0 to N - 1")) << shard;
  }
  EXPECT_THROW(Runtime({.target = "sm_90a"}).precompile({}, {.shards = 0}), InputError);
}

TEST_F(Deployment, ABadSpecIsReportedOnceAndStopsNoOther) {
  write_file(kernjit / "mixed.json", manifest_text({small_spec(128), R"({"op": "quantise"})"}));
  const Outcome outcome = precompile("mixed.json", {"--target", "sm_89"});
  EXPECT_TRUE(refused(outcome, "mixed.json: $.kernels[1].op"));
  EXPECT_EQ(lines_in(outcome.err), 1U);
  EXPECT_EQ(number(outcome, "compiled"), 2);
  EXPECT_EQ(number(outcome, "failed"), 1);
}

TEST_F(Deployment, AMissUnderNoCompilePrintsTheSpec) {
  kernjit.environment["KERNJIT_NO_COMPILE"] = "1";
  const Outcome outcome = precompile("one.json");
  EXPECT_EQ(outcome.status, 1);
  EXPECT_TRUE(has(outcome.err, Spec::parse(small_spec(128)).canonical()));
}

TEST_F(Deployment, WarmupFailsWithoutAGpu) {
  kernjit.environment["CUDA_VISIBLE_DEVICES"] = "-1";
  EXPECT_EQ(kernjit({"warmup", "one.json"}).status, 1);
  EXPECT_EQ(kernjit({"warmup", "one.json", "--target", "sm_90a"}).status, 1);
  EXPECT_TRUE(entries().empty());
  EXPECT_TRUE(refused(kernjit({"warmup", "absent.json"}), "absent.json"));
}

TEST_F(Deployment, ABundleIsReproducibleAndServesAnotherCache) {
  const std::string odd = "a b;$(c){}.kjb";
  precompile("three.json");
  EXPECT_EQ(number(kernjit({"cache", "export", odd, "--json"}), "entries"), 3);
  fs::remove_all(cache);
  precompile("three.json", {"-j", "1"});
  kernjit({"cache", "export", "again.kjb"});
  EXPECT_TRUE(read_file(kernjit / odd) == read_file(kernjit / "again.kjb"));

  fs::remove_all(cache);
  EXPECT_TRUE(has(kernjit({"cache", "import", odd}).out, "imported 3 entries"));
  EXPECT_EQ(number(precompile("three.json"), "cached"), 3);
}

TEST_F(Deployment, BadBundleCommandsLoseNothing) {
  precompile("one.json");
  EXPECT_TRUE(refused(kernjit({"cache", "export", "one.json"}), "not a bundle"));
  EXPECT_EQ(read_file(kernjit / "one.json"), small_manifest(1));
  kernjit({"cache", "export", "good.kjb"});
  const std::string good = read_file(kernjit / "good.kjb");

  fs::remove_all(cache);
  EXPECT_TRUE(refused(kernjit({"cache", "export", "good.kjb"}), "holds no entries"));
  EXPECT_TRUE(read_file(kernjit / "good.kjb") == good);
  write_file(kernjit / "cut.kjb", good.substr(0, good.size() - 1));
  EXPECT_TRUE(refused(kernjit({"cache", "import", "cut.kjb"}), "cut short"));
  EXPECT_TRUE(refused(kernjit({"cache", "import", "absent.kjb"}), "absent.kjb"));
  EXPECT_TRUE(entries().empty());
}

TEST_F(Deployment, BadCacheCommandsAreNamed) {
  EXPECT_TRUE(refused(kernjit({"cache"}), "is required"));
  EXPECT_TRUE(refused(kernjit({"cache", "lst"}), "lst"));
  EXPECT_TRUE(refused(kernjit({"cache", "export", ""}), "not a file's name"));
  kernjit.environment["KERNJIT_CACHE_DIR"] = "one.json";
  EXPECT_TRUE(refused(kernjit({"cache", "stats"}), "one.json is not a folder"));
  kernjit.environment = {{"HOME", ""}, {"XDG_CACHE_HOME", ""}};
  EXPECT_TRUE(refused(kernjit({"cache", "gc"}), "set KERNJIT_CACHE_DIR or HOME"));
}

TEST_F(Deployment, ListStatsAndVerifyShowADamagedEntry) {
  precompile("three.json");
  EXPECT_EQ(kernjit({"cache", "verify"}).status, 0);
  const fs::path damaged = entries().at(1);
  fs::resize_file(damaged, 1536);

  const std::string listing = kernjit({"cache", "list"}).out;
  EXPECT_EQ(lines_in(listing), 3U);
  for (const char* part : {"quantize: ", "1.5 KiB", "damaged"}) EXPECT_TRUE(has(listing, part));
  EXPECT_TRUE(has(kernjit({"cache", "list", "--json"}).out, R"("intact":false)"));
  EXPECT_TRUE(has(kernjit({"cache", "stats"}).out, "of 4.0 GiB"));
  EXPECT_EQ(number(kernjit({"cache", "stats", "--json"}), "entries"), 3);
  const Outcome verified = kernjit({"cache", "verify"});
  EXPECT_EQ(verified.status, 1);
  EXPECT_TRUE(has(verified.out, damaged.filename().string()));
}

TEST_F(Deployment, GcGoesByAgeAndSize) {
  precompile("three.json");
  const timespec then{.tv_sec = std::time(nullptr) - 3 * 86400};
  const timespec old[] = {then, then};
  ASSERT_EQ(::utimensat(AT_FDCWD, entries().at(0).c_str(), old, 0), 0);
  EXPECT_TRUE(has(kernjit({"cache", "list"}).out, "3d ago"));
  for (const char* age : {"30", "", "1w", "nand", "-1d"}) {
    EXPECT_TRUE(refused(kernjit({"cache", "gc", "--max-age", age}), "--max-age")) << age;
  }
  EXPECT_TRUE(refused(kernjit({"cache", "gc", "--max-size", "lots"}), "--max-size"));
  EXPECT_EQ(number(kernjit({"cache", "gc", "--json"}), "kept"), 3);
  EXPECT_EQ(number(kernjit({"cache", "gc", "--max-age", "48h", "--json"}), "kept"), 2);
  EXPECT_EQ(number(kernjit({"cache", "gc", "--max-size", "0", "--json"}), "removed"), 2);
}

TEST_F(Deployment, C20_TheSizeCapEvictsAndPrecompileThenFails) {
  precompile("one.json");
  const std::uintmax_t cap = fs::file_size(entries().at(0)) * 2;
  kernjit.environment["KERNJIT_CACHE_MAX_SIZE"] = std::to_string(cap);
  const Outcome outcome = precompile("three.json", {"-j", "1"});
  EXPECT_EQ(outcome.status, 1);
  EXPECT_EQ(number(outcome, "failed"), 3 - std::ssize(entries()));
  EXPECT_TRUE(has(outcome.err, "size cap"));
  EXPECT_LE(number(kernjit({"cache", "stats", "--json"}), "bytes"), static_cast<long>(cap));
  for (const char* bad : {"0", "big"}) {
    kernjit.environment["KERNJIT_CACHE_MAX_SIZE"] = bad;
    EXPECT_TRUE(refused(precompile("one.json"), "KERNJIT_CACHE_MAX_SIZE"));
  }
}

TEST(Sizes, AreDecimalOrBinary) {
  EXPECT_EQ(parse_size("", "4096"), 4096U);
  EXPECT_EQ(parse_size("", "500MB"), 500'000'000U);
  EXPECT_EQ(parse_size("", "1.5 GiB"), 3U << 29);
  EXPECT_EQ(parse_size("", "2Ki"), 2048U);
  for (const char* bad : {"", "G", "-1", "nan", "inf", "1e30", "4 GiBs"}) {
    EXPECT_THROW(parse_size("", bad), InputError) << bad;
  }
}

TEST_F(Deployment, SixteenRanksRecordEverySpecOnce) {
  const fs::path file = kernjit / "record.json";
  std::vector<pid_t> ranks(16);
  for (int rank = 0; rank < 16; ++rank) {
    ranks[rank] = ::fork();
    ASSERT_GE(ranks[rank], 0);
    if (ranks[rank] != 0) continue;
    // With a named M these have several variants, and none is loaded before a launch.
    [&]() noexcept {
      Runtime runtime({.target = "sm_90a", .record = file});
      for (const int width : {1000, 4 * rank + 1, 4 * rank + 2, 4 * rank + 3}) {
        std::string spec = small_spec(width);
        runtime.get_kernel(spec.replace(spec.find("[4"), 2, R"(["M")"));
      }
    }();
    ::_exit(0);
  }
  for (const pid_t rank : ranks) {
    int status = -1;
    ::waitpid(rank, &status, 0);
    EXPECT_EQ(status, 0);
  }
  const Manifest manifest = Manifest::read(file);
  EXPECT_EQ(manifest.items.size(), 1U + 16 * 3);
  EXPECT_TRUE(manifest.errors.empty());
}

TEST_F(Deployment, RecordingAddsToAManifestThroughALinkAndKeepsAMiss) {
  fs::create_symlink("one.json", kernjit / "link.json");
  Runtime runtime({.target = "sm_90a", .no_compile = true, .record = kernjit / "link.json"});
  EXPECT_THROW(runtime.get_kernel(small_spec(64)), Error);
  EXPECT_EQ(number(precompile("one.json"), "compiled"), 2);
}

TEST_F(Deployment, RecordingReplacesNoOtherFile) {
  write_file(kernjit / "notes.json", R"({"precious": 1})");
  for (const char* file : {"notes.json", ".", "absent/record.json"}) {
    kernjit.environment["KERNJIT_RECORD"] = file;
    EXPECT_TRUE(refused(precompile("one.json"), "KERNJIT_RECORD")) << file;
  }
  EXPECT_EQ(read_file(kernjit / "notes.json"), R"({"precious": 1})");
}

// Keeps a loopback port for the test. With SO_REUSEADDR on both, redis-server can still listen on it.
class Port {
 public:
  Port() {
    const int on = 1;
    sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    auto* generic = reinterpret_cast<sockaddr*>(&address);
    if (::setsockopt(socket_, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) != 0 ||
        ::bind(socket_, generic, size) != 0 || ::getsockname(socket_, generic, &size) != 0) {
      throw std::runtime_error("no loopback port is free");
    }
    number = std::to_string(ntohs(address.sin_port));
  }
  ~Port() { ::close(socket_); }

  std::string number;

 private:
  int socket_ = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
};

TEST_F(Deployment, RedisServesAnotherHostAndItsDeathCostsOneWarning) {
#if !KERNJIT_HAS_REDIS
  GTEST_SKIP() << "built without hiredis";
#endif
  const Port port;
  const fs::path log = kernjit / "redis.log";
  const Background server("redis-server", {"--bind", "127.0.0.1", "--port", port.number, "--save", "",
                                           "--requirepass", "p@ss", "--logfile", log});
  while (server.running() && !has(read_file(log), "Ready to accept")) std::this_thread::sleep_for(5ms);
  if (!server.running() && server.wait().status == 127) GTEST_SKIP() << "no redis-server";
  ASSERT_TRUE(server.running()) << read_file(log);

  kernjit.environment["KERNJIT_CACHE_REMOTE"] = "redis://:p%40ss@127.0.0.1:" + port.number;
  EXPECT_EQ(number(precompile("one.json"), "compiled"), 1);
  fs::remove_all(cache);
  EXPECT_EQ(number(precompile("one.json"), "cached"), 1);

  server.signal(SIGKILL);
  server.wait();
  const Outcome outcome = precompile("three.json");
  EXPECT_EQ(outcome.status, 0);
  EXPECT_EQ(number(outcome, "cached"), 1);
  EXPECT_EQ(lines_in(outcome.err), 1U) << outcome.err;
  EXPECT_FALSE(has(outcome.err, "p@ss") || has(outcome.err, "p%40ss"));
}

}  // namespace
}  // namespace jit::test::deployment
