#include <sys/stat.h>

#include "cache/bundle.hpp"
#include "cache/entry.hpp"
#include "cache/maintenance.hpp"
#include "tests/cache/fixture.hpp"

namespace jit::cache::test {
namespace {

class CacheTrust : public CacheTest {
 protected:
  void SetUp() override {
    if (::geteuid() != 0) GTEST_SKIP() << "acting as several users takes root";
  }

  void make_shared_directory() {
    fs::create_directory(directory);
    fs::permissions(directory, fs::perms::all);
  }

  // A folder with a well-formed but false entry 1.
  static void plant(const fs::path& path, uid_t owner, int mode) {
    fs::create_directory(path);
    spill(path / (key(1) + ".entry"), encode(key(1), entry(666)));
    fs::permissions(path, fs::perms(mode));
    ASSERT_EQ(::chown(path.c_str(), owner, owner), 0);
  }

  void expect_alice_avoids(const fs::path& planted) {
    as_user(kAlice, [&] {
      const Store store = open();
      EXPECT_TRUE(fill(store, 1) && fill(store, 2));
      EXPECT_THAT(warnings, ElementsAre(HasSubstr("owns and alone can write")));
      EXPECT_THAT(stats(directory).untrusted, ElementsAre(folder()));
      EXPECT_THROW(export_bundle(directory, scratch / "bundle"), std::invalid_argument);
      export_bundle(directory, scratch / "bundle", {}, Record{key(3), entry(3)});
      EXPECT_THROW(import_bundle(directory, scratch / "bundle"), std::runtime_error);
      EXPECT_EQ(gc(directory, {.max_bytes = 0}).removed, 0u);
    });
    EXPECT_THAT(names(planted), ElementsAre(key(1) + ".entry"));
  }
};

TEST_F(CacheTrust, C13_UsersOfASharedDirectoryKeepToTheirOwnFolders) {
  make_shared_directory();
  for (const uid_t user : {kAlice, kBob}) {
    as_user(user, [&] {
      ::umask(0);
      EXPECT_TRUE(fill(open(), 1));
      EXPECT_FALSE(fill(open(), 1));
      EXPECT_THAT(warnings, IsEmpty());
      EXPECT_EQ(fs::status(folder()).permissions(), fs::perms(0755));
      EXPECT_EQ(fs::status(file(1)).permissions(), fs::perms(0644));
    });
  }
  EXPECT_FALSE(hits(open(), 1)) << "root trusts neither";
}

TEST_F(CacheTrust, C13_AFolderPlantedByAnotherUserIsNotUsed) {
  make_shared_directory();
  plant(folder(kAlice), kBob, 0755);
  expect_alice_avoids(folder(kAlice));
}

TEST_F(CacheTrust, C13_OwningTheDirectoryEarnsNoTrust) {
  plant(directory, kBob, 0755);
  plant(folder(kAlice), kBob, 0755);
  expect_alice_avoids(folder(kAlice));
}

TEST_F(CacheTrust, C13_AnOwnFolderThatOthersCanWriteIsNotUsed) {
  make_shared_directory();
  plant(folder(kAlice), kAlice, 0775);
  expect_alice_avoids(folder(kAlice));
}

TEST_F(CacheTrust, C13_APlantedSymlinkIsNotFollowed) {
  make_shared_directory();
  plant(scratch / "elsewhere", kAlice, 0755);
  fs::create_directory_symlink(scratch / "elsewhere", folder(kAlice));
  expect_alice_avoids(scratch / "elsewhere");
}

TEST_F(CacheTrust, C13_AFolderSwappedDuringMakeIsNotWritten) {
  make_shared_directory();
  const auto swap = [&] {
    fs::rename(folder(), directory / "aside");
    plant(folder(), kBob, 0777);
    return entry(2);
  };
  EXPECT_EQ(open().find_or_make(key(2), Reach::host, swap), entry(2));
  EXPECT_THAT(names(folder()), ElementsAre(key(1) + ".entry"));
}

TEST_F(CacheTrust, C13_AStrangersFolderInASharedLayerServesOnlyWhenNamed) {
  make_shared_directory();
  as_user(kBob, [&] { fill(open(), 1); });
  as_user(kAlice, [&] {
    EXPECT_FALSE(hits(open(in({}, {directory})), 1));
    EXPECT_TRUE(hits(open(in({}, {folder(kBob)})), 1));
    EXPECT_THAT(warnings, ElementsAre(HasSubstr(folder(kBob).string())));
  });
}

TEST_F(CacheTrust, C6_OneUsersCacheServesAnotherAsALayerOrACopy) {
  as_user(kBob, [&] {
    ::umask(077);
    fill(open(), 1);
  });
  fs::rename(directory, scratch / "image");
  as_user(kAlice, [&] {
    EXPECT_TRUE(hits(open(in(directory, {scratch / "image"})), 1));
    fs::copy(scratch / "image", directory, fs::copy_options::recursive);
    EXPECT_TRUE(hits(open(), 1));
    EXPECT_TRUE(fill(open(), 2));
    EXPECT_EQ(gc(directory, {.max_bytes = 0}).removed, 2u);
    EXPECT_THAT(warnings, IsEmpty());
  });
}

TEST_F(CacheTrust, C5_RootsCacheServesAnotherUserAsItsDirectory) {
  fill(open(), 1);
  as_user(kAlice, [&] {
    const Store store = open();
    EXPECT_FALSE(fill(store, 1));
    EXPECT_THAT(warnings, IsEmpty());
    EXPECT_TRUE(fill(store, 2) && fill(store, 3));
    EXPECT_THAT(warnings, ElementsAre(HasSubstr("Permission denied")));
  });
}

}  // namespace
}  // namespace jit::cache::test
