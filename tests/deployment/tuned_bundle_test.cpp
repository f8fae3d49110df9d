#include "cache/bundle.hpp"
#include "cache/maintenance.hpp"
#include "compiler/plan/planner.hpp"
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
  fs::path tuning_entry() const { return entries().at(0); }  // Its key sorts first.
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
  EXPECT_NE(kernjit({"explain", "b.json"}).out, kernjit({"explain", "b.json", "--tuning", "none.json"}).out);
  EXPECT_TRUE(hits("a.json") && hits("b.json"));
}

TEST_F(TunedBundles, C15_NoBundleIsMadeOrReplacedWithoutAnIntactKernel) {
  build("a", 1024, true);
  const std::string good = read_file(kernjit / "a.kjb");
  const auto expect_refused = [&](std::string_view cause, const Arguments& more = {}) {
    for (const char* bundle : {"a.kjb", "new.kjb"}) {
      Arguments arguments = {"cache", "export", bundle};
      arguments.insert(arguments.end(), more.begin(), more.end());
      EXPECT_TRUE(refused(kernjit(arguments), cause));
    }
    EXPECT_TRUE(read_file(kernjit / "a.kjb") == good) << cause;
    EXPECT_FALSE(fs::exists(kernjit / "new.kjb")) << cause;
    EXPECT_TRUE(files_in(kernjit / ".", ".tmp").empty());
  };
  expect_refused("no such folder");
  expect_refused("no such folder", {"--tuning", "tuning.json"});
  import("a.kjb");
  const fs::path kernel = entries().at(1);
  fs::permissions(kernel.parent_path(), fs::perms::all);
  expect_refused("is not trusted");
  fs::permissions(kernel.parent_path(), fs::perms(0755));
  fs::resize_file(kernel, 100);
  expect_refused("damaged entries and tuning do not count");
}

TEST_F(TunedBundles, C16_NeitherGcNorTheCapTakesTheTuning) {
  build("a", 1024, true);
  import("a.kjb");
  const Outcome collected = kernjit({"cache", "gc", "--max-size", "0", "--max-age", "0s", "--json"});
  EXPECT_EQ(number(collected, "removed"), 1);
  EXPECT_EQ(number(collected, "kept"), 1);
  kernjit.environment = {{"KERNJIT_CACHE_DIR", "cache"}, {"KERNJIT_CACHE_MAX_SIZE", "1"}};
  EXPECT_FALSE(has(precompile("one.json").err, "is lost"));
  ASSERT_EQ(entries().size(), 1U);
  kernjit.environment = {{"KERNJIT_CACHE_DIR", "cache"}, {"KERNJIT_CACHE_LAYERS", "a"}};
  EXPECT_TRUE(hits("a.json"));
}

TEST_F(TunedBundles, C16_ALostTuningIsReportedUntilItIsImportedAgain) {
  build("a", 1024, true);
  const std::function<void()> losses[] = {
      [&] { fs::remove(tuning_entry()); }, [&] { fs::resize_file(tuning_entry(), 20); },
      [&] { fs::permissions(tuning_entry().parent_path(), fs::perms::all); },
      [&] {
        cache::rewrite(cache, tuning_entry().stem(),
                       [] { return cache::Entry{.payload = R"({"format": 2})"}; });
      }};
  for (const auto& lose : losses) {
    import("a.kjb");
    EXPECT_EQ(precompile("a.json").err, "");
    const fs::path folder = tuning_entry().parent_path();
    lose();
    EXPECT_TRUE(has(precompile("a.json").err, "is lost"));
    EXPECT_TRUE(has(kernjit({"cache", "export", "again.kjb"}).err, "is lost"));
    fs::permissions(folder, fs::perms(0755));
  }
  fs::remove(tuning_entry());
  EXPECT_EQ(kernjit({"cache", "verify"}).status, 1);
  kernjit.environment["KERNJIT_CACHE_DIR"] = "second";
  kernjit.environment["KERNJIT_CACHE_LAYERS"] = "cache";
  EXPECT_TRUE(has(precompile("a.json").err, "is lost"));
}

TEST_F(TunedBundles, C16_ChoicesThatAnImportDropsOrThePlannerLacksAreReported) {
  build("plain", 1024, false);
  build("a", 1024, true);
  for (int twice = 0; twice < 2; ++twice) EXPECT_EQ(kernjit({"cache", "import", "a.kjb"}).err, "");
  EXPECT_TRUE(has(kernjit({"cache", "import", "plain.kjb"}).err, "are dropped"));

  std::string tuning = read_file(kernjit / "tuning.json");
  write_file(kernjit / "tuning.json", tuning.insert(tuning.rfind('"'), " gone"));
  const Outcome outcome = precompile("a.json", {"--tuning", "tuning.json"});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_TRUE(has(outcome.err, "has no such plan"));
}

TEST_F(TunedBundles, ABadTuningIsNeitherExportedNorImported) {
  precompile("one.json");
  EXPECT_TRUE(refused(kernjit({"cache", "export", "bad.kjb", "--tuning", "one.json"}), "$.format"));
  cache::export_bundle(cache, kernjit / "bad.kjb", {},
                       cache::Record{std::string(32, '0') + ".tuning", {.payload = R"({"format": 4})"}});
  fs::remove_all(cache);
  EXPECT_TRUE(refused(kernjit({"cache", "import", "bad.kjb"}), "the tuning in bad.kjb: $.format is 4"));
  EXPECT_TRUE(entries().empty());
}

}  // namespace
}  // namespace jit::test::deployment
