#include <list>
#include <thread>

#include "cache/maintenance.hpp"
#include "tests/cache/fixture.hpp"

namespace jit::cache::test {
namespace {

class CacheLock : public CacheTest {
 protected:
  // Takes the lock on entry 1 and keeps it until released.
  void hold() {
    open().find_or_make(key(1), Reach::host, [&] { return holding.open(), release.pass(), entry(1); });
  }

  // Asks for four entries, and logs a digit for each that it makes.
  void race(Store store, int first) {
    for (int i = 0; i < 4; ++i) {
      const int n = (first + i) % 4;
      const auto make = [&] {
        std::ofstream(scratch / "made", std::ios::app) << n;
        std::this_thread::sleep_for(20ms);
        return entry(n);
      };
      EXPECT_TRUE(store.find_or_make(key(n), Reach::host, make) == entry(n));
    }
  }

  std::string made() const {
    std::string digits = slurp(scratch / "made");
    std::ranges::sort(digits);
    return digits;
  }

  const Gate holding, release;
};

TEST_F(CacheLock, C1_16ProcessesMakeEachEntryOnce) {
  std::list<Child> ranks;
  for (int rank = 0; rank < 16; ++rank) {
    ranks.emplace_back([&] {
      release.pass();
      race(open(), rank);
      EXPECT_THAT(warnings, IsEmpty());
    });
  }
  release.open(16);
  for (Child& rank : ranks) EXPECT_TRUE(rank.succeeds());
  EXPECT_EQ(made(), "0123");
}

TEST_F(CacheLock, C1_16ThreadsMakeEachEntryOnce) {
  const Store store = open();
  std::vector<std::jthread> threads(16);
  for (int i = 0; i < 16; ++i) threads[i] = std::jthread([&, i] { race(store, i); });
  threads.clear();
  EXPECT_EQ(made(), "0123");
}

TEST_F(CacheLock, C1_DifferentEntriesAreMadeSideBySide) {
  Child holder([&] { hold(); });
  holding.pass();
  EXPECT_TRUE(fill(open(), 2));
  EXPECT_THAT(warnings, IsEmpty());
  release.open();
  EXPECT_TRUE(holder.succeeds());
}

TEST_F(CacheLock, C2_AWaiterGoesOnWhenTheHolderIsKilled) {
  options.lock_wait = 24h;
  Child holder([&] { hold(); });
  holding.pass();
  Child waiter([&] { EXPECT_TRUE(fill(open(), 1)); });
  std::this_thread::sleep_for(30ms);
  holder.kill();
  EXPECT_TRUE(waiter.succeeds());
}

TEST_F(CacheLock, C2_AWaiterGivesUpOnAStoppedHolder) {
  Child holder([&] { hold(); });
  holding.pass();
  holder.signal(SIGSTOP);
  options.lock_wait = 30ms;
  EXPECT_TRUE(fill(open(), 1));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("gave up")));
  holder.signal(SIGCONT);
  release.open();
  EXPECT_TRUE(holder.succeeds());
  EXPECT_TRUE(hits(open(), 1));
}

TEST_F(CacheLock, C2_AnErrorInMakeReachesTheCallerAndFreesTheLock) {
  options.lock_wait = 0ms;
  EXPECT_THROW(open().find_or_make(key(1), Reach::host, []() -> Entry { throw std::range_error("no"); }),
               std::range_error);
  EXPECT_TRUE(fill(open(), 1));
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_F(CacheLock, C2_AChildForkedDuringMakeDoesNotKeepTheLock) {
  options.lock_wait = 0ms;
  std::optional<Child> child;
  open().find_or_make(key(1), Reach::host, [&] { return child.emplace([&] { release.pass(); }), entry(1); });
  fs::remove(file(1));
  EXPECT_TRUE(fill(open(), 1));
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_F(CacheLock, GcRemovesALockOnlyOnceItsHolderIsDead) {
  Child holder([&] { hold(); });
  holding.pass();
  EXPECT_EQ(gc(directory, {}).leftovers, 0u);
  EXPECT_THAT(names(folder()), ElementsAre(key(1) + ".lock"));
  holder.kill();
  EXPECT_EQ(gc(directory, {}).leftovers, 1u);
  EXPECT_THAT(names(folder()), IsEmpty());
}

}  // namespace
}  // namespace jit::cache::test
