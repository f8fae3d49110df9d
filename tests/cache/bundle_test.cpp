#include "cache/bundle.hpp"

#include "cache/entry.hpp"
#include "cache/maintenance.hpp"
#include "tests/cache/fixture.hpp"

namespace jit::cache::test {
namespace {

class CacheBundle : public CacheTest {
 protected:
  static std::string pack(const std::vector<std::string>& entries) {
    std::string bytes = "KJITBNDL" + encode_u32(1);
    for (const std::string& one : entries) bytes += encode_u32(one.size()) + one;
    return bytes + encode_u32(0) + encode_u32(entries.size());
  }

  // Why the bytes are refused, or "" if they are not or if anything was stored.
  std::string refusal(const std::string& bytes) {
    spill(bundle, bytes);
    try {
      import_bundle(directory, bundle);
    } catch (const std::invalid_argument& error) {
      if (!fs::exists(directory)) return error.what();
    }
    return "";
  }

  const fs::path bundle = scratch / "bundle";
};

TEST_F(CacheBundle, CarriesTheIntactEntriesToAnotherCache) {
  for (const int n : {1, 2, 3}) fill(open(), n);
  fs::resize_file(file(2), 100);
  EXPECT_EQ(export_bundle(directory, bundle), 2u);
  EXPECT_EQ(import_bundle(scratch / "other", bundle), 2u);
  for (const int n : {1, 2, 3}) EXPECT_EQ(hits(open(in(scratch / "other")), n), n != 2);
}

TEST_F(CacheBundle, ItsBytesDependOnTheEntriesAlone) {
  const std::string expected = pack({encode(key(1), entry(1)), encode(key(2), entry(2))});
  for (const int n : {2, 1}) fill(open(), n);
  export_bundle(directory, bundle);
  EXPECT_TRUE(slurp(bundle) == expected);
  fill(open(), 3);
  export_bundle(directory, bundle, std::vector{key(2), key(1), key(2)});
  EXPECT_TRUE(slurp(bundle) == expected);
}

TEST_F(CacheBundle, AFailedExportLeavesTheOldFile) {
  spill(bundle, "KJITBNDL old");
  EXPECT_THROW(export_bundle(directory, bundle), std::invalid_argument);
  fill(open(), 2);
  fs::create_symlink(bundle, scratch / "link");
  EXPECT_THROW(export_bundle(directory, bundle, std::vector{key(1)}), std::invalid_argument);
  EXPECT_THROW(export_bundle(directory, scratch / "link"), std::invalid_argument);
  EXPECT_THROW(export_bundle(directory, scratch / "absent/bundle"), std::invalid_argument);
  EXPECT_EQ(slurp(bundle), "KJITBNDL old");
  EXPECT_THAT(names(scratch.path()), ElementsAre("bundle", "cache", "link"));
}

TEST_F(CacheBundle, C3_NothingIsStoredFromACutOrFlippedBundle) {
  const std::string good = pack({encode(key(1), entry(1, 10)), encode(key(2), entry(2, 10))});
  for (std::size_t i = 0; i < good.size(); ++i) {
    std::string bad = good;
    bad[i] = static_cast<char>(bad[i] ^ 1 << i % 8);
    ASSERT_NE(refusal(bad), "") << "flipped at " << i;
    ASSERT_NE(refusal(good.substr(0, i)), "") << "cut at " << i;
  }
  EXPECT_NE(refusal(good + "x"), "");
  EXPECT_EQ(refusal(good), "");
}

TEST_F(CacheBundle, SaysWhyItIsRefused) {
  EXPECT_THAT(refusal("{}"), HasSubstr("not a kernjit bundle"));
  EXPECT_THAT(refusal("KJITBNDL" + encode_u32(2)), HasSubstr("format is 2"));
  EXPECT_THAT(refusal("KJITBNDL" + encode_u32(1) + encode_u32(0xffffffff)), HasSubstr("length is damaged"));
  EXPECT_THAT(refusal(pack({encode("../../" + key(1), entry(1))})), HasSubstr("entry 1 is damaged"));
  EXPECT_THROW(import_bundle(directory, scratch / "absent"), std::invalid_argument);
  EXPECT_THROW(import_bundle(directory, scratch.path()), std::invalid_argument);
}

}  // namespace
}  // namespace jit::cache::test
