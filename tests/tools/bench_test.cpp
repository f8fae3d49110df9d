#include <numeric>
#include <set>

#include <nlohmann/json.hpp>

#include "compiler/backend/backends.hpp"
#include "compiler/plan/planner.hpp"
#include "compiler/plan/tuning.hpp"
#include "compiler/spec/node.hpp"
#include "runtime/loading/loader.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/program.hpp"
#include "tests/support/targets.hpp"
#include "tools/kernjit/bench/contest.hpp"
#include "tools/kernjit/bench/indices.hpp"
#include "tools/kernjit/bench/report.hpp"
#include "tools/kernjit/bench/workload.hpp"

namespace jit::test {
namespace {

constexpr std::string_view kSpec = R"({"op": "gemm", "a": {"dtype": "e4m3", "shape": [24, 512]},
  "b": {"dtype": "e4m3", "shape": [256, 512]}, "a_scale": {"block": "row"}, "b_scale": {"block": "row"},
  "out": {"dtype": "bf16"}})";

std::string output_of(const Program& kernjit, const std::vector<std::string>& arguments) {
  const Outcome outcome = kernjit(arguments);
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  return outcome.out;
}

Manifest manifest_of(std::vector<std::string> flags) {
  flags.insert(flags.begin(), {"bench", "--manifest"});
  Manifest manifest = Manifest::parse(output_of(Program(), flags));
  EXPECT_EQ(manifest.errors, std::vector<std::string>());
  return manifest;
}

TEST(Tune, TakesNoPlanThatIsSlowerInEitherPlaceOfAModel) {
  const auto beats_ten = [](double between, double chained) {
    return tools::Entrant{.us_between = between, .us_chained = chained}.beats(
        {.us_between = 10, .us_chained = 10});
  };
  EXPECT_TRUE(beats_ten(9.7, 10));
  EXPECT_FALSE(beats_ten(10.2, 8));
  EXPECT_FALSE(beats_ten(8, 10.2));
  EXPECT_FALSE(beats_ten(9.95, 9.95));
  EXPECT_FALSE(beats_ten(0, 0));  // It failed.
}

TEST(Bench, BadInputIsRefusedBeforeAnyGpuIsNeeded) {
  const Program kernjit;
  write_file(kernjit / "spec.json", kSpec);
  write_file(kernjit / "bad.json", R"({"op": "gemm"})");
  const std::pair<std::vector<std::string>, const char*> cases[] = {
      {{"bench"}, "give --suite"},
      {{"bench", "--suite", "rowwise-decod"}, "rowwise-decode"},
      {{"bench", "--shapes", "lama"}, "llama"},
      {{"bench", "-M", "1", "-N", "16"}, "go together"},
      {{"bench", "-M", "0", "-N", "16", "-K", "16"}, "--M"},
      {{"bench", "--shapes", "llama", "--recipe", "blok"}, "block"},
      {{"bench", "--suite", "bmm", "--csv", "missing/rows.csv"}, "cannot be written"},
      {{"tune"}, "files"},
      {{"tune", "bad.json"}, "$.a"},
      {{"tune", "spec.json", "--candidates", "0"}, "--candidates"},
      {{"tune", "spec.json", "--out", "missing/tuning.json"}, "cannot be written"},
      {{"tune", "spec.json", "--out", "spec.json"}, "$.format"}};
  for (const auto& [arguments, cause] : cases) {
    const Outcome outcome = kernjit(arguments);
    EXPECT_EQ(outcome.status, 2) << cause;
    EXPECT_TRUE(holds(outcome.err, cause));
  }
  EXPECT_EQ(read_file(kernjit / "spec.json"), kSpec);
}

TEST(Bench, TheManifestHasEveryCombination) {
  const Manifest manifest =
      manifest_of({"-B", "1,4", "-M", "1,16,64", "-N", "256", "-K", "128,512", "--recipe", "rowwise,block"});
  ASSERT_EQ(manifest.items.size(), 2 * 3 * 2 * 2);
  const std::string& last = manifest.items.back().spec.canonical();
  for (const char* part : {"[4,256,512]", "[128,128]", R"("max":64)"}) EXPECT_TRUE(holds(last, part));
}

TEST(Bench, NamedSetsGiveValidManifests) {
  EXPECT_EQ(manifest_of({"--shapes", "llama"}).items.size(), 7 * 8);
  EXPECT_GT(manifest_of({"--suite", "all"}).items.size(), manifest_of({"--suite", "bmm"}).items.size());
}

std::vector<std::string> specs_of(const Manifest& manifest) {
  std::vector<std::string> specs;
  for (const Manifest::Item& item : manifest.items) specs.push_back(item.spec.canonical());
  return specs;
}

TEST(Bench, ASweepFollowsItsSeedAndTimesTheDefaultSpec) {
  const Manifest sweep = manifest_of({"--suite", "sweep-rowwise", "--seed", "7"});
  EXPECT_GE(sweep.items.size(), 200);
  EXPECT_EQ(specs_of(sweep), specs_of(manifest_of({"--suite", "sweep-rowwise", "--seed", "7"})));
  EXPECT_NE(specs_of(sweep), specs_of(manifest_of({"--suite", "sweep-rowwise", "--seed", "8"})));
  int up_to_128 = 0;
  for (const Manifest::Item& item : sweep.items) {
    EXPECT_FALSE(item.spec.parsed().op->rows().constant());
    EXPECT_FALSE(holds(item.spec.canonical(), R"("constant_weights":true)"));
    up_to_128 += item.spec.parsed().dims.at(0).max <= 128 ? 1 : 0;
  }
  EXPECT_NEAR(up_to_128, static_cast<double>(sweep.items.size()) / 2, 2);  // Log-uniform.
  EXPECT_EQ(manifest_of({"--suite", "wgrad"}).items.size(), 3);
}

TEST(Bench, TheEpilogueSuiteStandsApartAndHasTheOperandsThatItChecks) {
  const Manifest suite = manifest_of({"--suite", "epilogue"});
  const std::vector<std::string> all = specs_of(manifest_of({"--suite", "all"}));
  const std::vector<std::string> extras[] = {{"out", "r"}, {"out"}, {"out"}, {"out", "out_scale"}};
  ASSERT_EQ(suite.items.size(), 3 * std::size(extras));
  for (size_t i = 0; const Manifest::Item& item : suite.items) {
    EXPECT_EQ(std::ranges::count(all, item.spec.canonical()), 0);
    std::set<std::string> expected = {"a", "b", "a_scale", "b_scale"};
    for (const std::string& name : extras[i++ % std::size(extras)]) expected.insert(name);
    std::set<std::string> names;  // A Workload fills each of these.
    for (const OperandInfo& operand : item.spec.operands(tools::sample_dims(item.spec, 1)))
      names.insert(operand.name);
    EXPECT_EQ(names, expected);
  }
}

TEST(Bench, TheAttentionSuiteKeepsItsFixedRowsAndDrawsTheRest) {
  const std::vector<std::string> first = specs_of(manifest_of({"--suite", "attention", "--seed", "7"}));
  const std::vector<std::string> second = specs_of(manifest_of({"--suite", "attention", "--seed", "8"}));
  ASSERT_EQ(first.size(), 2 * (11 + 20 + 4));
  ASSERT_EQ(second.size(), first.size());
  for (size_t i = 0; i < first.size(); ++i)
    EXPECT_EQ(first[i] != second[i], i % 35 >= 11 && i % 35 < 31) << i;
}

TEST(Bench, EachGroupOfASuiteHasItsOwnMean) {
  const auto row = [](const char* group, double us) {
    return tools::Row{.suite = "attention", .group = group, .ours = {us}, .rival = {4}, .serial_us = us};
  };
  const std::string text = tools::summary({row("one", 2), row("one", 8), row("two", 5)});
  for (const char* line : {"attention, one: 1.000", "attention, two: 0.800"}) EXPECT_TRUE(holds(text, line));
}

TEST(Bench, TheHelperKernelsCompile) {
  EXPECT_FALSE(holds(Nvrtc::get().compile(tools::helper_source(Target::sm_90a)).log, "warning"));
}

TEST(Bench, TheJsonReportHasNullForATimeThatIsMissing) {
  const tools::Row row{.suite = "host", .shape = "1x2", .ours = {2, 0.5}, .flops = 4e6, .bytes = 6e3};
  EXPECT_EQ(nlohmann::json::parse(tools::json_of(R"(a "GPU")", 3, {row})), nlohmann::json::parse(R"({
      "device": "a \"GPU\"", "copy_tb_per_s": 3, "rows": [
      {"suite": "host", "shape": "1x2", "us": 2, "spread": 0.5, "serial_us": null, "tflop_per_s": 2,
       "gb_per_s": 3, "error": 0, "rival_us": null, "rival_spread": 0, "burst_ratio": 0}]})"));
}

std::string gather(const std::string& shape, const std::string& more = "") {
  return R"({"op": "kv_gather", "k_cache": {"dtype": "e4m3", "shape": ["blocks", 16, 2, 64]},
      "block_table": {"shape": ["S", "C"]}, "k": {"dtype": "bf16", "shape": )" +
         shape + '}' + more + '}';
}

// What `tune` would fill an operand with, for 16384 rows.
std::vector<i64> drawn(const std::string& json, std::string_view name) {
  const Spec spec = Spec::parse(json);
  const std::vector<OperandInfo> operands = spec.operands(tools::sample_dims(spec, 16384));
  return tools::random_indices(spec, *std::ranges::find(operands, name, &OperandInfo::name), operands);
}

TEST(Workloads, GatherFullSequencesFromBlocksOfTheCache) {
  const std::string padded = gather(R"(["S", "L", 2, 64])");
  EXPECT_EQ(drawn(padded, "seq_lens"), std::vector<i64>(16, 1024));
  const std::vector<i64> table = drawn(padded, "block_table");
  EXPECT_EQ(std::set(table.begin(), table.end()).size(), 4096);
  EXPECT_EQ(std::ranges::max(table), 4095);

  const std::string packed = gather(R"(["T", 2, 64])", R"(, "seq_starts": {"strides": [2]})");
  EXPECT_EQ(drawn(packed, "seq_lens"), std::vector<i64>(16, 1024));
  EXPECT_EQ(drawn(packed, "seq_starts").at(2 * 15), 15 * 1024);
}

TEST(Workloads, AttentionFillsItsTableAndSharesOutItsRows) {
  const std::string decode = R"({"op": "attention", "q": {"dtype": "bf16", "shape": ["T", 8, 64]},
      "k_cache": {"dtype": "e4m3", "shape": ["blocks", 16, 2, 64]}, "v_channels": 32,
      "block_table": {"shape": ["S", "C"]})";
  const std::string mixed = decode + R"(, "q_starts": {}})";
  EXPECT_EQ(drawn(mixed, "seq_lens"), std::vector<i64>(16, 4096));
  EXPECT_EQ(drawn(mixed, "q_starts").at(16), 16384);
  const std::vector<i64> table = drawn(mixed, "block_table");
  EXPECT_EQ(std::set(table.begin(), table.end()).size(), 16 * 4096 / 16);
  EXPECT_EQ(drawn(decode + R"(, "dims": {"T": [1, 40]}})", "seq_lens"), std::vector<i64>(40, 4096));
}

TEST(Workloads, SlotsStayWithinASmallCache) {
  const std::vector<i64> slots = drawn(R"({"op": "kv_write", "k": {"dtype": "bf16", "shape": ["M", 2, 64]},
      "k_cache": {"dtype": "e4m3", "shape": [100, 2, 64]}})",
                                       "slots");
  EXPECT_EQ(slots.size(), 16384);
  EXPECT_EQ(std::ranges::max(slots), 99);
}

TEST(Workloads, GroupsHoldTheExpectedRows) {
  const auto grouped = [](const std::string& shape, const std::string& key) {
    return R"({"op": "gemm", "a": {"dtype": "e4m3", "shape": )" + shape + R"(}, "expected_rows": 16, ")" +
           key +
           R"(": {"dtype": "i32"}, "b": {"dtype": "e4m3", "shape": [4, 64, 128]}, "a_scale": {"block": "row"},
           "b_scale": {"block": "row"}, "out": {"dtype": "bf16"}})";
  };
  EXPECT_EQ(drawn(grouped("[4, 4096, 128]", "row_counts"), "row_counts"), std::vector<i64>(4, 16));
  const std::vector<i64> sizes = drawn(grouped("[4096, 128]", "group_sizes"), "group_sizes");
  EXPECT_EQ(std::reduce(sizes.begin(), sizes.end()), 4 * 16);
}

class GpuBench : public testing::Test {
 protected:
  void SetUp() override {
    if (const std::string reason = why_unavailable("cuda"); !reason.empty()) GTEST_SKIP() << reason;
  }
};

TEST_F(GpuBench, TimesListedShapesAndWritesEachReport) {
  const Program kernjit;
  const std::string table =
      output_of(kernjit, {"bench", "-M", "16", "-N", "256", "-K", "512", "--recipe", "rowwise,block",
                          "--quantize", "--csv", "rows.csv", "--json", "rows.json", "--chart", "rows.svg"});
  for (const char* shape : {"16x256x512 rowwise", "16x256x512 block"}) {
    EXPECT_TRUE(holds(table, shape));
    EXPECT_TRUE(holds(read_file(kernjit / "rows.csv"), shape));
  }
  EXPECT_EQ(Node::read(kernjit / "rows.json")["rows"].items(2, 2)[1]["shape"].string(), "16x256x512 block");
  EXPECT_TRUE(holds(read_file(kernjit / "rows.svg"), "</svg>"));
}

TEST_F(GpuBench, EachEpiloguePassesItsCheck) {
  EXPECT_TRUE(holds(output_of(Program(), {"bench", "--suite", "epilogue"}), "4096x7168x8192 swiglu to fp8"));
}

TEST_F(GpuBench, AttentionIsTuned) {
  const Program kernjit;
  write_file(kernjit / "spec.json", R"({"op": "attention", "q": {"dtype": "bf16", "shape": [4, 8, 128]},
      "k_cache": {"dtype": "e4m3", "shape": ["blocks", 16, 2, 128]}, "v_cache": {"shape": ["blocks", 16, 2, 128]},
      "block_table": {"shape": ["S", "C"]}, "q_starts": {}, "recipe": "vllm_group", "return_lse": true})");
  EXPECT_TRUE(holds(output_of(kernjit, {"tune", "spec.json", "--out", "tuning.json"}), "us planned"));
}

TEST_F(GpuBench, ThePlanThatTuneChoosesIsUsed) {
  Program kernjit;
  write_file(kernjit / "spec.json", kSpec);
  const std::string report =
      output_of(kernjit, {"tune", "spec.json", "--candidates", "3", "--out", "tuning.json"});
  const Spec spec = Spec::parse(kSpec);
  const Target target = resolve_target("cuda");
  const RowRange rows = variants_of(spec, target).at(0);
  const Tuning tuning = Tuning::read(kernjit / "tuning.json");
  const std::string stored = tuning.choice(spec, target, rows);
  ASSERT_NE(stored, "");
  const std::string chosen = chosen_candidate(spec, target, rows, tuning).name;
  EXPECT_TRUE(holds(report, "us with " + chosen));

  // The winner may be the planner's own choice, which would also be used with the file ignored.
  const std::string runner_up = ranked_candidates(spec, target, rows).at(1).name;
  std::string edited = read_file(kernjit / "tuning.json");
  write_file(kernjit / "edited.json", edited.replace(edited.find(stored), stored.size(), runner_up));
  kernjit.environment["KERNJIT_LOG"] = "1";
  for (const auto& [file, plan] : {std::pair("tuning.json", chosen), {"edited.json", runner_up}}) {
    const Outcome warmed = kernjit({"warmup", "spec.json", "--tuning", file});
    EXPECT_EQ(warmed.status, 0);
    EXPECT_TRUE(holds(warmed.err, '(' + plan + ')'));
  }
}

TEST_F(GpuBench, TuningKeepsAGemmWithinItsBinaries) {
  const Program kernjit;
  std::string named(kSpec);
  named.replace(named.find("24"), 2, R"("M")");
  for (const std::string bounds : {"[0, 256]", "[257, 1000000]"}) {
    write_file(kernjit / "spec.json", R"({"dims": {"M": )" + bounds + "}, " + named.substr(1));
    output_of(kernjit, {"tune", "spec.json", "--candidates", "3", "--out", "tuning.json"});
  }
  const Spec spec = Spec::parse(named);
  const Target target = resolve_target("cuda");
  const Tuning tuning = Tuning::read(kernjit / "tuning.json");
  std::set<std::string> plans;
  for (const RowRange rows : variants_of(spec, target, tuning)) {
    EXPECT_NE(tuning.choice(spec, target, rows), "") << rows.min;
    plans.insert(chosen_candidate(spec, target, rows, tuning).name);
  }
  EXPECT_LE(plans.size(), kMostBinaries);
}

TEST_F(GpuBench, TunesAGatherOfSequences) {
  const Program kernjit;
  write_file(kernjit / "spec.json", gather(R"(["S", "L", 2, 64])"));
  EXPECT_TRUE(holds(output_of(kernjit, {"tune", "spec.json"}), "us with held="));
}

}  // namespace
}  // namespace jit::test
