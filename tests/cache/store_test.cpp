#include <sys/resource.h>
#include <sys/stat.h>
#include <xxhash.h>

#include <random>
#include <thread>

#include "cache/entry.hpp"
#include "cache/maintenance.hpp"
#include "tests/cache/fixture.hpp"

namespace jit::cache::test {
namespace {

using CacheStore = CacheTest;

std::string sealed(const std::string& body) {
  XXH128_canonical_t digest;
  XXH128_canonicalFromHash(&digest, XXH3_128bits(body.data(), body.size()));
  return body + std::string(std::begin(digest.digest), std::end(digest.digest));
}

TEST_F(CacheStore, MakesOnceThenHits) {
  EXPECT_FALSE(hits(open(), 1));
  EXPECT_FALSE(fs::exists(directory));
  EXPECT_TRUE(fill(open(), 1));
  EXPECT_FALSE(fill(open(), 1));
  EXPECT_THAT(names(folder()), ElementsAre(key(1) + ".entry", "tally"));
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_F(CacheStore, RefusesMalformedKeys) {
  for (const std::string& bad :
       {std::string("abc"), key(1) + "/../x", key(1) + "A", "g" + key(1), key(1) + std::string(100, 'x')}) {
    EXPECT_THROW(open().find(bad, Reach::host), std::invalid_argument) << bad;
  }
}

// These bytes were put together from the grammar. Every release must read them: never edit them.
TEST_F(CacheStore, Format1IsFrozen) {
  using namespace std::string_literals;
  const std::string bytes =
      "KJITENTR\1\0\0\0"
      "\54\0\0\0"
      "00000000000000000000000000000001.sm_90a.cu13"
      "\6\0\0\0cu\0bin\2\0\0\0op\4\0\0\0gemm"
      "\xb3\xda\x15\xf1\x14\x1d\x2e\xa6\x64\xc4\xd2\x09\x66\xea\xd7\x45"s;
  const Entry expected{{{"op", "gemm"}}, "cu\0bin"s};
  fill(open(), 1);
  spill(file(1), bytes);
  EXPECT_EQ(open().find(key(1), Reach::host), expected);
  EXPECT_EQ(encode(key(1), expected), bytes);
}

TEST_F(CacheStore, C3_EveryCutAndEveryFlippedBitIsAMiss) {
  const std::string good = encode(key(1), entry(1, 20));
  fill(open(), 1);
  for (std::size_t i = 0; i < good.size(); ++i) {
    spill(file(1), good.substr(0, i));
    ASSERT_FALSE(open().find(key(1), Reach::host)) << "cut at " << i;
    for (int bit = 0; bit < 8; ++bit) {
      std::string bad = good;
      bad[i] = static_cast<char>(bad[i] ^ 1 << bit);
      spill(file(1), bad);
      ASSERT_FALSE(open().find(key(1), Reach::host)) << "flipped at " << i;
    }
  }
}

TEST_F(CacheStore, C3_WhatIsNotThisKeysEntryIsRebuilt) {
  fill(open(), 1);
  const std::string good = slurp(file(1)), body = good.substr(0, good.size() - 16);
  const std::map<std::string, std::function<void()>> faults = {
      {"newer format", [&] { spill(file(1), sealed(std::string(body).replace(8, 1, "\2"))); }},
      {"false length", [&] { spill(file(1), sealed(std::string(body).replace(12, 4, "\xff\xff\xff\xff"))); }},
      {"half a note", [&] { spill(file(1), sealed(body + encode_u32(0))); }},
      {"another key", [&] { spill(file(1), encode(key(2), entry(2))); }},
      {"trailing byte", [&] { spill(file(1), good + "x"); }},
      {"a terabyte", [&] { fs::resize_file(file(1), std::uint64_t{1} << 40); }},
      {"a FIFO", [&] { fs::remove(file(1)), ::mkfifo(file(1).c_str(), 0644); }},
  };
  for (const auto& [name, damage] : faults) {
    damage();
    EXPECT_TRUE(fill(open(), 1)) << name;
    EXPECT_TRUE(hits(open(), 1)) << name;
  }
}

// The cap keeps the writer missing, and evicting too.
TEST_F(CacheStore, C3_200KillsWhileWritingLeaveNoEntryThatReadsWrong) {
  constexpr int kSize = 200'000;
  options.max_bytes = 5 * kSize;
  std::mt19937 random(1);
  int found = 0;
  for (int round = 0; round < 200; ++round) {
    fs::remove(file(round % 8));
    const Gate started;
    Child writer([&] {
      Store store = open();
      for (int i = 0;; ++i) {
        const int n = (round + i) % 8;
        store.find_or_make(key(n), Reach::host, [&] { return started.open(), entry(n, kSize); });
      }
    });
    started.pass();
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 2000));
    writer.kill();
    ASSERT_THAT(verify(directory).damaged, IsEmpty());
    for (int n = 0; n < 8; ++n) {
      const std::optional<Entry> read = open().find(key(n), Reach::host);
      ASSERT_TRUE(!read || read == entry(n, kSize));
      found += read.has_value();
    }
  }
  EXPECT_GT(found, 0);
  EXPECT_GT(std::ranges::count_if(names(folder()), [](const auto& name) { return name.ends_with(".tmp"); }),
            0)
      << "no kill fell inside a write";
}

TEST_F(CacheStore, C4_AFailedRenameReturnsWhatWasMade) {
  fs::create_directories(file(1) / "in the way");
  fs::permissions(folder(), fs::perms(0755));
  EXPECT_TRUE(fill(open(), 1));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("cannot rename")));
  EXPECT_THAT(names(folder()), ElementsAre(key(1) + ".entry"));
}

TEST_F(CacheStore, C4_TheDirectoryMayVanishDuringMake) {
  Store store = open();
  EXPECT_EQ(store.find_or_make(key(1), Reach::host, [&] { return fs::remove_all(directory), entry(1); }),
            entry(1));
  EXPECT_TRUE(hits(store, 1));
}

TEST_F(CacheStore, C5_HitsWriteNothing) {
  fill(open(), 1);
  const fs::file_time_type past = fs::last_write_time(file(1)) - 48h;
  const fs::path paths[] = {directory, folder(), folder() / "tally", file(1)};
  for (const fs::path& path : paths) fs::last_write_time(path, past);
  EXPECT_FALSE(fill(open(), 1));
  EXPECT_FALSE(fill(open(in(scratch / "upper", {directory})), 1));
  for (const fs::path& path : paths) EXPECT_TRUE(fs::last_write_time(path) == past) << path;
  EXPECT_FALSE(fs::exists(scratch / "upper"));
}

TEST_F(CacheStore, C5_AReadOnlyCacheHitsSilentlyAndMissesWithOneWarning) {
  as_user(kAlice, [&] {
    const Store store = open();
    fill(store, 1);
    fs::permissions(folder(), fs::perms(0555));
    EXPECT_FALSE(fill(store, 1));
    EXPECT_THAT(warnings, IsEmpty());
    EXPECT_TRUE(fill(store, 2) && fill(store, 2) && fill(store, 3));
    EXPECT_THAT(warnings, ElementsAre(HasSubstr("Permission denied")));
    fs::permissions(folder(), fs::perms(0755));
  });
}

// A limit on file size fails a write halfway, as a full disk does.
TEST_F(CacheStore, C5_AFullDiskGivesOneWarningAndLeavesNoFile) {
  Child child([&] {
    std::signal(SIGXFSZ, SIG_IGN);
    const rlimit limit{1000, 1000};
    ASSERT_EQ(::setrlimit(RLIMIT_FSIZE, &limit), 0);
    const Store store = open();
    EXPECT_TRUE(fill(store, 1) && fill(store, 2));
    EXPECT_THAT(warnings, ElementsAre(HasSubstr("cannot write")));
  });
  EXPECT_TRUE(child.succeeds());
  EXPECT_THAT(names(folder()), IsEmpty());
}

TEST_F(CacheStore, C5_NoUsableDirectoryGivesOneWarning) {
  spill(scratch / "file", "");
  for (const fs::path& path : {scratch / "file", scratch / "file/below"}) {
    warnings.clear();
    const Store store = open(in(path));
    EXPECT_TRUE(fill(store, 1) && fill(store, 2));
    EXPECT_EQ(warnings.size(), 1u) << path;
  }
}

TEST_F(CacheStore, AnUnsetDirectoryKeepsNothingInSilence) {
  const Store store = open(in({}));
  EXPECT_TRUE(fill(store, 1) && fill(store, 1));
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_F(CacheStore, C5_AnAbsentLayerGivesOneWarning) {
  fill(open(), 1);
  const Store store = open(in({}, {scratch / "absent", directory}));
  EXPECT_TRUE(hits(store, 1));
  EXPECT_FALSE(hits(store, 2));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("absent")));
}

TEST_F(CacheStore, C6_AMovedOrCopiedCacheHits) {
  fill(open(), 1);
  fs::rename(directory, scratch / "moved");
  fs::copy(scratch / "moved", scratch / "copied", fs::copy_options::recursive);
  EXPECT_TRUE(hits(open(in(scratch / "moved")), 1));
  EXPECT_TRUE(hits(open(in(scratch / "copied")), 1));
}

TEST_F(CacheStore, AnOversizedEntryIsReturnedButNotStored) {
  Entry huge{{}, std::string(kMaxEntryBytes, 'x')};
  EXPECT_TRUE(open().find_or_make(key(1), Reach::host, [&] { return huge; }) == huge);
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("64 MiB")));
  EXPECT_THAT(names(folder()), IsEmpty());
}

}  // namespace
}  // namespace jit::cache::test
