#include <regex>

#include <gmock/gmock.h>

#include "cache/store.hpp"
#include "compiler/plan/planner.hpp"
#include "compiler/spec/node.hpp"
#include "runtime/loading/bundles.hpp"
#include "tests/deployment/fixture.hpp"

// format1/ is what release 0.1 made of its manifest.json and tuning.json for sm_90a: a cache and a bundle.
// gemm_tuning.json names plans that it offered for gemm_manifest.json, one for each of its ranges.
// format2/ has the same two files, with choices for parts of ranges and for an MoE layer.
// Every later release must read them, so never make them again. A new format gets a folder of its own.
namespace jit::test::deployment {
namespace {

const fs::path kFolder = KERNJIT_FORMAT1_FOLDER;
const std::regex kStages(R"( stages=\d+)");

struct Kept {
  std::string key, op;
  size_t place;  // In the manifest.
  size_t payload_bytes;
};
const Kept kKept[] = {{"10a2bb72ad9dd78763d248d99d9ac89a.sm_90a.cu13", "kv_write", 2, 14232},
                      {"561fc8577070d0db6c6427ae39f03661.sm_90a.cu13", "quantize", 0, 13696},
                      {"6275e0004abe94c22127061cb5ef66f7.sm_90a.cu13", "gemm", 1, 17936}};

class Format1 : public testing::Test {
 protected:
  // A checkout may be another user's or group-writable, and the store passes over such a folder.
  void copy_cache() const {
    fs::copy(kFolder / "cache", cache, fs::copy_options::recursive);
    fs::permissions(cache / "user-0", fs::perms::owner_all);
  }

  void expect_entries(cache::Options place) const {
    cache::Store store(std::move(place));
    for (const Kept& kept : kKept) {
      const auto entry = store.find(kept.key, cache::Reach::host);
      ASSERT_TRUE(entry) << kept.key;
      EXPECT_EQ(entry->payload.size(), kept.payload_bytes);
      EXPECT_TRUE(entry->payload.starts_with("\177ELF"));
      EXPECT_EQ(entry->notes.at("op"), kept.op);
      // Tuning files know a spec by its hash, which therefore must not change.
      EXPECT_EQ(entry->notes.at("hash"), manifest.items.at(kept.place).spec.hash());
      EXPECT_EQ(entry->notes.at("hash"), Spec::parse(entry->notes.at("spec")).hash());
    }
  }

  void expect_followed(const Tuning& tuning) const {
    const Spec& spec = manifest.items.at(2).spec;
    const RowRange rows = variants_of(spec, Target::sm_90a).at(0);
    EXPECT_EQ(plan_for(spec, Target::sm_90a, rows, tuning).name, "heads=4 threads=64");
  }

  const Manifest manifest = Manifest::read(kFolder / "manifest.json");
  const Program kernjit;
  const fs::path cache = kernjit / "cache";
};

TEST_F(Format1, ACacheIsReadAsADirectoryAndAsALayer) {
  copy_cache();
  expect_entries({.directory = cache});
  expect_entries({.layers = {cache}});
}

TEST_F(Format1, ACacheIsListedAndVerified) {
  copy_cache();
  const Outcome listed = kernjit({"cache", "list"});
  for (const Kept& kept : kKept)
    EXPECT_THAT(listed.out, testing::ContainsRegex(kept.key + "[^\n]* " + kept.op));
  const Outcome verified = kernjit({"cache", "verify", "--json"});
  EXPECT_EQ(verified.status, 0);
  EXPECT_EQ(number(verified, "intact"), 3);
}

TEST_F(Format1, ABundleIsImportedWithItsTuning) {
  EXPECT_EQ(number(kernjit({"cache", "import", kFolder / "kernels.kjb", "--json"}), "entries"), 4);
  expect_entries({.directory = cache});
  expect_followed(tuning_for({.cache_dir = cache}));
}

TEST_F(Format1, ATuningFileIsFollowed) { expect_followed(Tuning::read(kFolder / "tuning.json")); }

// Each row gets the plan of the choice that begins last at or before it.
void expect_choices_followed(const std::string& text, const fs::path& manifest) {
  const Tuning tuning = Tuning::parse(text, "");
  std::map<std::string, std::map<i64, std::string>> plans;  // By hash and first row.
  const Node file = Node::parse(text, "");
  for (const Node& choice : file["choices"].items(1, 100))
    plans[choice["hash"].string()][choice["first_row"].integer(0, kMaxElements)] = choice["plan"].string();

  const auto less_stages = [](const std::string& name) { return std::regex_replace(name, kStages, ""); };
  const Manifest specs = Manifest::read(manifest);
  ASSERT_EQ(specs.items.size(), plans.size());
  for (const Manifest::Item& item : specs.items) {
    const auto& by_row = plans.at(item.spec.hash());
    for (const RowRange rows : variants_of(item.spec, Target::sm_90a, tuning)) {
      const std::string name = plan_for(item.spec, Target::sm_90a, rows, tuning).name;
      for (const i64 row : {rows.min, rows.max}) {
        EXPECT_EQ(less_stages(name), less_stages(std::prev(by_row.upper_bound(row))->second))
            << item.place << ", row " << row;
      }
    }
  }
}

TEST(ReleasedTunings, AreFollowedWhateverStagesNowFitAndOnceWrittenAgain) {
  for (const fs::path& folder : {kFolder, kFolder.parent_path() / "format2"}) {
    SCOPED_TRACE(folder);
    const std::string released = read_file(folder / "gemm_tuning.json");
    const std::string newest = Tuning::parse(released, "").json();
    EXPECT_TRUE(has(newest, R"("format": 3)") && !has(newest, "stages"));
    for (const std::string& text : {released, std::regex_replace(released, kStages, " stages=99"), newest})
      expect_choices_followed(text, folder / "gemm_manifest.json");
  }
}

}  // namespace
}  // namespace jit::test::deployment
