#include "cache/maintenance.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <list>

#include "tests/cache/fixture.hpp"

namespace jit::cache::test {
namespace {

using CacheUpkeep = CacheTest;

void backdate(const fs::path& path, int read_hours_ago, int written_hours_ago) {
  const std::time_t now = std::time(nullptr);
  const timespec times[] = {{now - read_hours_ago * 3600, 0}, {now - written_hours_ago * 3600, 0}};
  ASSERT_EQ(::utimensat(AT_FDCWD, path.c_str(), times, 0), 0);
}

TEST_F(CacheUpkeep, AnAbsentDirectoryIsEmptyAndStaysAbsent) {
  EXPECT_THAT(list(directory), IsEmpty());
  EXPECT_EQ(stats(directory).entries, 0u);
  EXPECT_EQ(gc(directory, {.max_bytes = 0}).removed, 0u);
  EXPECT_FALSE(fs::exists(directory));
}

TEST_F(CacheUpkeep, ListStatsAndVerifyAgreeWithTheFiles) {
  for (const int n : {3, 1, 2}) fill(open(), n);
  fs::resize_file(file(2), 100);
  const std::vector<Listing> listings = list(directory);
  ASSERT_EQ(listings.size(), 3u);
  EXPECT_EQ(listings[0].key, key(1));
  EXPECT_EQ(listings[2].notes, entry(3).notes);
  EXPECT_EQ(stats(directory).entries, 3u);
  EXPECT_EQ(stats(directory).bytes, 2 * fs::file_size(file(1)) + 100);
  EXPECT_EQ(verify(directory).intact, 2u);
  EXPECT_THAT(verify(directory).damaged, ElementsAre(file(2)));
}

TEST_F(CacheUpkeep, GcBySizeTakesTheLeastRecentlyUsed) {
  for (const int n : {1, 2, 3}) fill(open(), n);
  backdate(file(1), 1, 90);
  backdate(file(2), 50, 50);
  backdate(file(3), 90, 2);
  const std::uint64_t size = fs::file_size(file(1));
  const Collected collected = gc(directory, {.max_bytes = 2 * size});
  EXPECT_EQ(collected.removed_bytes, size);
  EXPECT_EQ(collected.kept, 2u);
  EXPECT_FALSE(fs::exists(file(2)));
}

TEST_F(CacheUpkeep, GcByAgeDoesNotCountVerifyingAsUse) {
  for (const int n : {1, 2}) fill(open(), n);
  backdate(file(1), 50, 50);
  EXPECT_EQ(verify(directory).intact, 2u);
  EXPECT_EQ(gc(directory, {.max_age = 48h}).removed, 1u);
  EXPECT_TRUE(hits(open(), 2));
}

TEST_F(CacheUpkeep, GcRemovesOnlyTheCachesOwnFiles) {
  fill(open(), 1);
  fs::create_directory(file(2));
  fs::create_symlink(directory / "notes.txt", file(3));
  for (const fs::path& path : {directory / "notes.txt", folder() / "my.entry", folder() / "x.tmp",
                               folder() / "x.lock", folder() / key(4), folder() / (key(4) + ".entry.bak")}) {
    spill(path, "mine");
    backdate(path, 50, 50);
  }
  spill(folder() / (key(5) + ".entry-0000000a.tmp"), "being written");
  std::set<std::string> expected = names(folder());
  expected.erase(file(1).filename());
  const fs::path abandoned = folder() / (key(5) + ".entry-0000000b.tmp");
  spill(abandoned, "half");
  backdate(abandoned, 2, 2);

  EXPECT_EQ(gc(directory, {.max_bytes = 0}).leftovers, 1u);
  EXPECT_EQ(names(folder()), expected);
  EXPECT_EQ(slurp(directory / "notes.txt"), "mine");
}

TEST_F(CacheUpkeep, WritesKeepTheCacheUnderItsCap) {
  options.max_bytes = 100'000;
  for (int n = 0; n < 100; ++n) {
    fill(open(), n);
    ASSERT_LE(stats(directory).bytes, options.max_bytes);
  }
  EXPECT_GT(stats(directory).bytes, options.max_bytes * 8 / 10);
  EXPECT_TRUE(hits(open(), 99));
}

TEST_F(CacheUpkeep, AWriteScansOnlyWhenTheTallyIsOverTheCapOrLost) {
  for (int n = 0; n < 30; ++n) fill(open(), n);
  spill(folder() / (key(99) + ".lock"), "");  // A scan would remove it.
  fill(open(), 30);
  EXPECT_TRUE(fs::exists(folder() / (key(99) + ".lock")));
  fs::remove(folder() / "tally");
  options.max_bytes = 100'000;
  fill(open(), 31);
  EXPECT_LE(stats(directory).bytes, options.max_bytes);
}

TEST_F(CacheUpkeep, EvictionIsSafeBesideReadersAndWriters) {
  std::list<Child> users;
  for (int user = 0; user < 3; ++user) {
    users.emplace_back([&] {
      const Store store = open();
      for (int made = 0, i = 0; made < 30; ++i)
        made += fill(store, i % 8);  // Ends only if gc keeps evicting.
      EXPECT_THAT(warnings, IsEmpty());
    });
  }
  Child collector([&] {
    while (verify(directory).damaged.empty()) gc(directory, {.max_bytes = 10'000});
    ADD_FAILURE() << "verify saw damage";
  });
  for (Child& user : users) EXPECT_TRUE(user.succeeds());
}

}  // namespace
}  // namespace jit::cache::test
