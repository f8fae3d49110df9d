#pragma once

#include <fmt/format.h>
#include <gmock/gmock.h>
#include <grp.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <set>
#include <sstream>

#include "cache/store.hpp"
#include "tests/support/scratch.hpp"

namespace jit::cache::test {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

inline std::string key(int n) { return fmt::format("{:032x}.sm_90a.cu13", n); }

inline Entry entry(int n, std::size_t size = 5000) {
  Entry entry{{{"number", std::to_string(n)}}, std::string(size, '\0')};
  for (std::size_t i = 0; i < size; i += 61) entry.payload[i] = static_cast<char>(i + n);
  return entry;
}

inline std::string slurp(const fs::path& path) {
  return (std::ostringstream() << std::ifstream(path, std::ios::binary).rdbuf()).str();
}

inline void spill(const fs::path& path, const std::string& bytes) {
  fs::remove(path);  // ext4 flushes a file that is truncated and rewritten, which is slow.
  std::ofstream(path, std::ios::binary) << bytes;
}

inline std::set<std::string> names(const fs::path& folder) {
  std::set<std::string> names;
  for (const auto& item : fs::directory_iterator(folder)) names.insert(item.path().filename());
  return names;
}

// A forked process. It succeeds if no expectation in `body` fails, and is killed if nobody waits for it.
class Child {
 public:
  explicit Child(const std::function<void()>& body) {
    std::fflush(nullptr);
    pid_ = ::fork();
    if (pid_ < 0) throw std::runtime_error("cannot fork");
    if (pid_ > 0) return;
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    ::alarm(60);  // A hang becomes a failure.
    EXPECT_NO_THROW(body());
    std::fflush(nullptr);
    ::_exit(::testing::Test::HasFailure());
  }
  Child(const Child&) = delete;
  ~Child() { kill(); }

  void signal(int number) const { ::kill(pid_, number); }

  bool succeeds() {
    int status = -1;
    ::waitpid(std::exchange(pid_, 0), &status, 0);
    return status == 0;
  }

  void kill() {
    if (pid_ == 0) return;
    signal(SIGKILL);
    succeeds();
  }

 private:
  pid_t pid_;
};

// A semaphore between processes.
class Gate {
 public:
  Gate() { EXPECT_EQ(::pipe(ends_), 0); }
  Gate(const Gate&) = delete;
  ~Gate() {
    for (const int end : ends_) ::close(end);
  }

  void open(int count = 1) const {
    EXPECT_EQ(::write(ends_[1], std::string(count, 'x').data(), count), count);
  }

  void pass() const {
    pollfd ready{ends_[0], POLLIN, 0};
    ASSERT_EQ(::poll(&ready, 1, 60'000), 1) << "the gate was never opened";
    char token;
    EXPECT_EQ(::read(ends_[0], &token, 1), 1);
  }

 private:
  int ends_[2];
};

inline constexpr uid_t kAlice = 61001;
inline constexpr uid_t kBob = 61002;

// Runs `body` in a child as `user`, or as the caller if that is not root.
inline void as_user(uid_t user, const std::function<void()>& body) {
  Child child([&] {
    if (::geteuid() == 0) {
      ASSERT_TRUE(::setgroups(0, nullptr) == 0 && ::setgid(user) == 0 && ::setuid(user) == 0);
    }
    body();
  });
  EXPECT_TRUE(child.succeeds());
}

class CacheTest : public ::testing::Test {
 protected:
  CacheTest() { fs::permissions(scratch.path(), fs::perms(01777)); }  // Children run as other users.

  Store open(Options changed) {
    changed.warn = [this](const std::string& message) { warnings.push_back(message); };
    return Store(std::move(changed));
  }
  Store open() { return open(options); }

  // Whether the entry had to be made.
  static bool fill(Store store, int n, Reach reach = Reach::host) {
    bool made = false;
    EXPECT_TRUE(store.find_or_make(key(n), reach, [&] { return made = true, entry(n); }) == entry(n));
    return made;
  }

  static bool hits(Store store, int n, Reach reach = Reach::host) {
    const std::optional<Entry> found = store.find(key(n), reach);
    EXPECT_TRUE(!found || found == entry(n));
    return found.has_value();
  }

  static Options in(const fs::path& directory, std::vector<fs::path> layers = {}) {
    Options options;
    options.directory = directory;
    options.layers = std::move(layers);
    return options;
  }

  fs::path folder(uid_t user = ::geteuid()) const { return directory / fmt::format("user-{}", user); }
  fs::path file(int n) const { return folder() / (key(n) + ".entry"); }

  jit::test::Scratch scratch;
  const fs::path directory = scratch / "cache";
  Options options = in(directory);
  std::vector<std::string> warnings;
};

}  // namespace jit::cache::test
