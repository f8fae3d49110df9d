#include "cache/bundle.hpp"
#include "compiler/planner.hpp"
#include "tests/deployment/fixture.hpp"

namespace jit::test::deployment {
namespace {

class TunedBundles : public Deployment {
 protected:
  // Writes NAME.json and NAME.kjb from an empty cache. A tuned one has only the planner's last choice.
  void build(const std::string& name, int width, bool tuned) {
    const Spec spec = Spec::parse(small_spec(width));
    const RowRange rows = variants_of(spec, Target::sm_90a).at(0);
    const auto candidates = ranked_candidates(spec, Target::sm_90a, rows);
    ASSERT_GT(candidates.size(), 1U);
    Tuning tuning;
    tuning.choose(spec, Target::sm_90a, rows, candidates.back().name);
    write_file(kernjit / "tuning.json", tuning.json());
    write_file(kernjit / (name + ".json"), small_spec(width));

    kernjit.environment = {{"KERNJIT_CACHE_DIR", name}, {"KERNJIT_TUNING", tuned ? "tuning.json" : ""}};
    ASSERT_EQ(number(precompile(name + ".json"), "compiled"), 1);
    ASSERT_EQ(number(kernjit({"cache", "export", name + ".kjb", "--json"}), "entries"), tuned ? 2 : 1);
    kernjit.environment = {{"KERNJIT_CACHE_DIR", "cache"}, {"KERNJIT_NO_COMPILE", "1"}};
  }

  void import(const std::string& bundle) { ASSERT_EQ(kernjit({"cache", "import", bundle}).status, 0); }
  bool hits(const std::string& file, const Arguments& more = {}) {
    return number(precompile(file, more), "cached") == 1;
  }
};

TEST_F(TunedBundles, ServeAHostThatHasNoTuningFile) {
  build("a", 1024, true);
  build("b", 2048, true);
  import("a.kjb");
  import("b.kjb");
  EXPECT_TRUE(hits("a.json") && hits("b.json"));

  write_file(kernjit / "none.json", Tuning().json());
  EXPECT_FALSE(hits("a.json", {"--tuning", "none.json"}));

  kernjit({"cache", "export", "both.kjb"});
  kernjit.environment["KERNJIT_CACHE_DIR"] = "second";
  import("both.kjb");
  EXPECT_TRUE(hits("a.json") && hits("b.json"));
}

TEST_F(TunedBundles, ServeFromALayerBesideATunedCache) {
  build("a", 1024, true);
  build("b", 2048, true);
  import("a.kjb");
  kernjit.environment["KERNJIT_CACHE_LAYERS"] = "cache";
  kernjit.environment["KERNJIT_CACHE_DIR"] = "second";
  import("b.kjb");
  EXPECT_TRUE(hits("a.json") && hits("b.json"));
}

TEST_F(TunedBundles, AnUntunedBundleDropsTheOldChoicesForItsSpecsAlone) {
  build("a", 1024, true);
  build("b", 2048, true);
  build("plain", 1024, false);
  for (const char* bundle : {"a.kjb", "b.kjb", "plain.kjb"}) import(bundle);
  write_file(kernjit / "none.json", Tuning().json());
  EXPECT_EQ(kernjit({"explain", "a.json"}).out, kernjit({"explain", "a.json", "--tuning", "none.json"}).out);
  EXPECT_TRUE(hits("a.json") && hits("b.json"));
}

TEST_F(TunedBundles, ABadTuningIsNeitherExportedNorImported) {
  precompile("one.json");
  EXPECT_TRUE(refused(kernjit({"cache", "export", "bad.kjb", "--tuning", "one.json"}), "$.format"));
  cache::export_bundle(cache, kernjit / "bad.kjb", {},
                       cache::Record{std::string(32, '0') + ".tuning", {.payload = R"({"format": 2})"}});
  fs::remove_all(cache);
  EXPECT_TRUE(refused(kernjit({"cache", "import", "bad.kjb"}), "the tuning in bad.kjb: $.format is 2"));
  EXPECT_TRUE(entries().empty());
}

}  // namespace
}  // namespace jit::test::deployment
