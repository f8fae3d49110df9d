#include "compiler/plan/planner.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <future>
#include <set>

#include "compiler/backend/backends.hpp"
#include "compiler/backend/resources.hpp"
#include "compiler/emit/emit.hpp"
#include "compiler/spec/hash.hpp"
#include "tests/support/compiles.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/program.hpp"

namespace jit::test {
namespace {

constexpr Target kHopper = Target::sm_90a;

std::string quantize(const std::string& shape, const std::string& recipe, const std::string& rest = "") {
  return R"({"op": "quantize", "x": {"dtype": "bf16", "shape": )" + shape + R"(}, "recipe": ")" + recipe +
         '"' + rest + '}';
}

std::string dequantize() {
  return R"({"op": "dequantize", "q": {"dtype": "e4m3", "shape": ["M", 7168]}, "scale": {"block": [1, 128]},
             "out": {"dtype": "bf16"}})";
}

Spec rows_within(const std::string& bounds, const std::string& shape = R"(["M", 4096])") {
  return Spec::parse(quantize(shape, "fbgemm_row", R"(, "dims": {"M": )" + bounds + '}'));
}

using Ends = std::vector<std::pair<i64, i64>>;

Ends ends_of(const Spec& spec) {
  Ends ends;
  for (const RowRange rows : variants_of(spec, kHopper)) ends.emplace_back(rows.min, rows.max);
  return ends;
}

Plan last_plan(const Spec& spec, Target target = kHopper) {
  return plan_for(spec, target, variants_of(spec, target).back());
}

TEST(Extents, EqualProductsCompareEqual) {
  const Extent m = Extent::dim(0);
  const Extent n = Extent::dim(1);
  EXPECT_TRUE(m * 3 * n == n * m * 3);
  EXPECT_TRUE(ceil_div(m * 256, 128) == m * 2);
  EXPECT_FALSE(round_up(m, 4) == m);
  EXPECT_EQ((m * 0).constant(), 0);
  EXPECT_EQ(n.as_dim(), 1);
  EXPECT_FALSE((n * 2).as_dim());
  EXPECT_EQ(round_up(m, 4).text(std::vector<Dim>{{"M"}}), "ceil_div(M, 4) * 4");
  EXPECT_EQ(round_up(m, 4).code(), "ceil_div(dim[0], 4) * 4");
}

TEST(Extents, EvaluateAsArithmeticDoesAndKeepTheirKnownDivisor) {
  for (const i64 multiple : {1, 6, 16}) {
    for (const i64 factor : {1, 3, 8}) {
      for (const i64 pad : {1, 4, 6, 128}) {
        const Extent extent = round_up(Extent::dim(0) * factor, pad);
        const i64 divisor = extent.known_divisor(std::vector<Dim>{{.multiple_of = multiple}});
        EXPECT_EQ(divisor % pad, 0);
        for (i64 m = 0; m < 300; m += multiple) {
          const i64 value = extent.evaluate(std::array{m});
          ASSERT_EQ(value, (m * factor + pad - 1) / pad * pad);
          ASSERT_EQ(value % divisor, 0);
        }
      }
    }
  }
}

TEST(Extents, ProductsSaturate) {
  const Extent square = Extent::dim(0) * Extent::dim(0);
  EXPECT_EQ(square.evaluate(std::array{i64{1} << 24}), kMaxElements);
  EXPECT_EQ(square.evaluate(std::array{kMaxElements}), kMaxElements + 1);
}

TEST(Operands, OverlapIsJudgedByNestingOfTheAxes) {
  using Pair = std::array<i64, 2>;
  EXPECT_FALSE(may_overlap(Pair{3, 4}, Pair{4, 1}));
  EXPECT_FALSE(may_overlap(Pair{3, 4}, Pair{1, 3}));
  EXPECT_FALSE(may_overlap(Pair{1, 4}, Pair{0, 1}));
  EXPECT_FALSE(may_overlap(Pair{0, 4}, Pair{0, 0}));
  EXPECT_TRUE(may_overlap(Pair{3, 4}, Pair{3, 1}));
  EXPECT_TRUE(may_overlap(Pair{2, 2}, Pair{1, 1}));
  EXPECT_TRUE(may_overlap(Pair{2, 4}, Pair{0, 1}));
}

TEST(Variants, CoverEveryRowCountOnce) {
  const Ends all = ends_of(rows_within("{}"));
  ASSERT_GT(all.size(), 1);
  EXPECT_EQ(all.front().first, 0);
  EXPECT_GE(all.back().second, kMaxElements);
  for (size_t i = 1; i < all.size(); ++i) EXPECT_EQ(all[i].first, all[i - 1].second + 1);
  EXPECT_EQ(ends_of(Spec::parse(quantize("[3, 7, 64]", "fbgemm_row"))), (Ends{{21, 21}}));
}

TEST(Variants, BoundsSelectThemAndNeverMoveTheirEnds) {
  const Ends all = ends_of(rows_within("{}"));
  const std::string end = std::to_string(all[0].second);
  const std::string next = std::to_string(all[1].first);
  EXPECT_EQ(ends_of(rows_within("[1, " + end + "]")), Ends{all[0]});
  EXPECT_EQ(ends_of(rows_within("[" + end + ", " + next + "]")), (Ends{all[0], all[1]}));
  EXPECT_EQ(ends_of(rows_within("[" + next + ", " + next + "]")), Ends{all[1]});
  EXPECT_EQ(ends_of(rows_within("[1, 1]", R"(["M", )" + next + ", 64]")), Ends{all[1]});
}

TEST(Plans, SayWhyTheyAreOffTheFastPath) {
  EXPECT_TRUE(last_plan(rows_within("{}")).slow_because.empty());
  EXPECT_TRUE(holds(last_plan(rows_within("{}", R"([8, "M"])")).slow_because.at(0), "multiple_of"));
  EXPECT_TRUE(last_plan(rows_within(R"({"multiple_of": 16})", R"([8, "M"])")).slow_because.empty());
}

TEST(Tunings, OverrideOneVariantOfOneTargetWhileTheirPlanIsLegal) {
  const Spec spec = rows_within("{}");
  const std::vector<RowRange> ranges = variants_of(spec, kHopper);
  const std::vector<Candidate> ranked = ranked_candidates(spec, kHopper, ranges[0]);
  std::set<std::string> names;
  for (const Candidate& candidate : ranked) EXPECT_TRUE(names.insert(candidate.name).second);
  ASSERT_GT(names.size(), 1);

  Tuning written;
  written.choose(spec, kHopper, ranges[0], ranked.back().name);
  written.choose(spec, kHopper, ranges[1], "a plan of some other release");
  const Scratch scratch;
  write_file(scratch / "tuning.json", written.json());
  const Tuning tuning = Tuning::read(scratch / "tuning.json");

  EXPECT_EQ(plan_for(spec, kHopper, ranges[0]).name, ranked.front().name);
  EXPECT_EQ(plan_for(rows_within("[1, 2]"), kHopper, ranges[0], tuning).name, ranked.back().name);
  EXPECT_EQ(plan_for(spec, kHopper, ranges[1], tuning).name, plan_for(spec, kHopper, ranges[1]).name);
  EXPECT_EQ(tuning.choice(spec, Target::sm_89, ranges[0]), "");
}

TEST(Tunings, HaveTheNewestFormatAndMayDivideARange) {
  const Spec spec = rows_within("{}");
  const RowRange whole = variants_of(spec, kHopper).at(0);
  Tuning tuning;
  tuning.choose(spec, kHopper, whole, "whole");
  EXPECT_TRUE(holds(tuning.json(), R"("format": 3)"));
  tuning.choose(spec, kHopper, {3, 5}, "part");

  const Tuning read = Tuning::parse(tuning.json(), "text");
  std::vector<std::pair<i64, std::string>> choices;
  for (const RowRange rows : variants_of(spec, kHopper, read)) {
    if (rows.max <= whole.max) choices.emplace_back(rows.max, read.choice(spec, kHopper, rows));
  }
  EXPECT_EQ(choices, (decltype(choices){{2, "whole"}, {5, "part"}, {whole.max, "whole"}}));
}

TEST(Tunings, BadFilesAreRefused) {
  const Scratch scratch;
  const auto reading = [&](const std::string& text) {
    write_file(scratch / "tuning.json", text);
    return [&] { Tuning::read(scratch / "tuning.json"); };
  };
  EXPECT_TRUE(refuses(reading(R"({"format": 4, "new": 1})"), "tuning.json: $.format is 4"));
  EXPECT_TRUE(refuses(reading(R"({"format": 1})"), "$.choices is missing"));
  EXPECT_TRUE(refuses(reading(R"({"format": 1, "choices": [{"target": "sm_90"}]})"), R"(mean "sm_90a"?)"));
  EXPECT_TRUE(refuses(
      reading(R"({"format": 1, "choices": [{"hash": "0", "target": "cpu", "first_row": 0, "plan": "\""}]})"),
      "$.choices[0].plan"));
  EXPECT_TRUE(refuses(reading(R"({"format": 2, "choices": [
      {"hash": "0", "target": "cpu", "first_row": 9, "last_row": 8, "plan": "p"}]})"),
                      "$.choices[0].last_row"));
}

TEST(Keys, C7OneByteOfATemplateChangesThoseOfTheKernelsThatUseIt) {
  for (const Target target : {Target::cpu, kHopper}) {
    const Spec spec = rows_within("{}");
    const Plan plan = last_plan(spec, target);
    const Source source = emit(spec, plan, target);
    std::set<std::string_view> mattered;
    for (size_t i = 0; i < template_files().size(); ++i) {
      std::vector<SourceFile> edited(template_files().begin(), template_files().end());
      const std::string text = std::string(edited[i].text) + ' ';
      edited[i].text = text;
      if (cache_key(spec, emit(spec, plan, target, edited)) != cache_key(spec, source))
        mattered.insert(edited[i].path);
    }
    EXPECT_EQ(mattered.size(), source.headers.size());
    EXPECT_TRUE(mattered.contains(plan.launches[0].file));
    EXPECT_TRUE(mattered.contains("base/base.hpp"));
    EXPECT_FALSE(mattered.contains("quantize/dequantize.hpp"));
  }
}

TEST(Keys, C7EachFlagPlanTargetAndHostHasItsOwn) {
  const Spec spec = rows_within("{}");
  const Source source = emit(spec, last_plan(spec), kHopper);
  std::set<std::string> keys;
  const auto is_new = [&](const Source& other, std::string_view host = "") {
    return keys.insert(cache_key(spec, other, host)).second;
  };
  for (const Candidate& candidate : ranked_candidates(spec, kHopper, {0, 1})) {
    EXPECT_TRUE(is_new(emit(spec, candidate.build(), kHopper))) << candidate.name;
  }
  for (const Target target : kGpuTargets) EXPECT_TRUE(is_new(emit(spec, last_plan(spec), target)));
  EXPECT_TRUE(is_new(source, "+avx2"));
  for (size_t i = 0; i < source.flags.size(); ++i) {
    Source edited = source;
    ++edited.flags[i].back();
    EXPECT_TRUE(is_new(edited)) << edited.flags[i];
  }
  EXPECT_NE(hash_of({"ab", "c"}), hash_of({"a", "bc"}));
}

TEST(Keys, IgnoreTheNamesAndBoundsOfDimensions) {
  const auto key = [](const Spec& spec) { return cache_key(spec, emit(spec, last_plan(spec), kHopper)); };
  EXPECT_EQ(key(rows_within("[1, 1e9]")), key(Spec::parse(quantize(R"(["tokens", 4096])", "fbgemm_row"))));
}

TEST(ResourceReports, AreReadForEachSymbol) {
  const std::string log =
      "ptxas info    : Function properties for k_0\n"
      "    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads\n"
      "ptxas info    : Used 30 registers, used 0 barriers\n"
      "ptxas info    : Function properties for k_1\n"
      "    24 bytes stack frame, 20 bytes spill stores, 20 bytes spill loads\n"
      "ptxas info    : Used 64 registers, used 1 barriers, 512 bytes smem\n";
  const auto read = [&](const std::string& symbol) {
    const Resources used = resources_of(log, symbol);
    return std::array{used.registers, used.static_shared_bytes, used.stack_bytes};
  };
  EXPECT_EQ(read("k_0"), (std::array{30, 0, 0}));
  EXPECT_EQ(read("k_1"), (std::array{64, 512, 24}));
  EXPECT_EQ(read("k"), (std::array{0, 0, 0}));
}

TEST(Nvrtc, LeavesTheStackLimitAlone) {
  const auto stack_limit = [] {
    rlimit limit{};
    ::getrlimit(RLIMIT_STACK, &limit);
    return limit.rlim_cur;
  };
  const rlim_t before = stack_limit();
  const Spec spec = rows_within("{}");
  auto binary = std::async(std::launch::async,
                           [&] { return Nvrtc::get().compile(emit(spec, last_plan(spec), kHopper)); });
  while (binary.wait_for(std::chrono::milliseconds(1)) != std::future_status::ready)
    ASSERT_EQ(stack_limit(), before);
  EXPECT_TRUE(binary.get().code.starts_with("\177ELF"));
}

class QuantizeTemplates : public testing::TestWithParam<Target> {};

TEST_P(QuantizeTemplates, CompileCleanly) {
  const std::string shape = R"(["M", 7168])";
  const std::string both = R"(, "transpose": true, "pad_rows_to": 16)";
  std::vector<std::string> specs = {quantize(shape, "mslk_row", R"(, "scale_ub": {})"),
                                    quantize(shape, "te_current"), quantize(shape, "te_1x128", both),
                                    dequantize()};
  if (GetParam() == kHopper) {
    for (const char* recipe : {"fbgemm_row", "vllm_group", "deepgemm_128x128", "static"}) {
      specs.push_back(quantize(shape, recipe));
      specs.push_back(quantize(shape, recipe, both));
    }
    specs.push_back(quantize(R"(["M", 5000])", "fbgemm_row", R"(, "pad_to": 128)"));
    specs.push_back(quantize(R"(["M", 53248])", "mslk_row"));
    specs.push_back(quantize(R"([8, "M", 2048])", "deepgemm_1x128", R"(, "row_counts": {"dtype": "i32"})"));
  }
  for (const std::string& spec : specs) expect_compiles_cleanly(spec, GetParam());
}

INSTANTIATE_TEST_SUITE_P(For, QuantizeTemplates, testing::ValuesIn(kGpuTargets),
                         [](const auto& info) { return std::string(name_of(info.param)); });

}  // namespace
}  // namespace jit::test
