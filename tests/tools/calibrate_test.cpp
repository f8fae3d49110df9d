#include <regex>

#include "compiler/ops/gemm/cost.hpp"
#include "compiler/spec/parsed.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/program.hpp"
#include "tools/kernjit/calibrate/calibration.hpp"

namespace jit::test {
namespace {

const std::filesystem::path kRoot = KERNJIT_SOURCE_FOLDER;

std::vector<double> numbers_in(const std::string& header) {
  const std::regex member(R"(double \w+ = ([^;]+);)");
  std::vector<double> numbers;
  for (std::sregex_iterator match(header.begin(), header.end(), member), end; match != end; ++match)
    numbers.push_back(std::stod(match->str(1)));
  return numbers;
}

TEST(Calibrate, TheKeptTimingsGiveTheCostsInUse) {
  const Program kernjit;
  const std::string header = read_file(kRoot / "compiler/ops/gemm/costs.hpp");
  write_file(kernjit / "costs.hpp", std::regex_replace(header, std::regex(R"(= \d\.\d+e)"), "= 9.999e"));
  const Outcome outcome = kernjit({"calibrate", "--refit", "--timings",
                                   kRoot / "tools/kernjit/calibrate/timings.json", "--costs", "costs.hpp"});
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const std::vector<double> kept = numbers_in(header);
  const std::vector<double> fitted = numbers_in(read_file(kernjit / "costs.hpp"));
  ASSERT_EQ(fitted.size(), sizeof(GemmCosts) / sizeof(double));
  for (size_t i = 0; i < kept.size(); ++i) EXPECT_NEAR(fitted[i], kept[i], 0.02 * kept[i]) << "cost " << i;
}

// To the times that the model itself gives under other costs.
tools::Fit fit_to(const GemmCosts& other, const std::vector<tools::Product>& products) {
  tools::Timings timings;
  for (const tools::Product& product : products) {
    const Spec spec = product.spec();
    const auto& op = dynamic_cast<const Gemm&>(*spec.parsed().op);
    const GemmProblem problem(op, product.m);
    auto& times = timings.products.emplace_back(tools::TimedProduct{product}).us;
    const std::vector<GemmTile> tiles = offered_tiles(op);
    for (size_t i = 0; i < tiles.size(); i += 11) {
      if (suits(tiles[i], problem))
        times["wgmma " + tiles[i].name()] = TileModel(op, tiles[i], other).microseconds(problem);
    }
    // The spec that is timed must have those plans, and take the product's sizes.
    const Spec kind = product.spec_of_kind();
    for (const auto& [name, us] : times)
      EXPECT_TRUE(kind.parsed().op->candidate_named(Target::sm_90a, {}, name)) << name;
    EXPECT_EQ(kind.operands(product.dims_of_kind()).back().shape, (std::vector{product.m, product.n}));
  }
  return tools::fit_costs(timings);
}

TEST(Calibrate, FindsTheCostOfEachWidening) {
  GemmCosts other;
  other.int4_to_fp8 *= 1.3;
  other.nvfp4_to_16_bits *= 0.8;
  other.fp8_to_16_bits *= 1.4;
  std::vector<tools::Product> products;
  for (const auto& [format, wide] :
       {std::pair{"mxfp4", false}, {"int4", false}, {"nvfp4", true}, {"mxfp8", true}}) {
    const tools::Product kind{.recipe = "rowwise", .format = format, .wide_tokens = wide};
    std::ranges::copy(tools::LayerDraw(5).products(kind, 6, 1, 2048), std::back_inserter(products));
  }
  const tools::Fit fit = fit_to(other, products);
  for (const auto cost : {&GemmCosts::mxfp4_to_fp8, &GemmCosts::int4_to_fp8, &GemmCosts::nvfp4_to_16_bits,
                          &GemmCosts::int4_to_16_bits, &GemmCosts::fp8_to_16_bits})
    EXPECT_NEAR(fit.costs.*cost / other.*cost, 1, 0.02);
}

TEST(Calibrate, FindsTheCostsOfAGpuWithFasterMemory) {
  GemmCosts other;
  other.dram_per_byte *= 0.7;
  other.load_latency *= 1.2;
  const tools::Fit fit = fit_to(other, tools::LayerDraw(5).products({"rowwise"}, 20, 1, 2048));
  EXPECT_LT(fit.error, 0.005);
  EXPECT_NEAR(fit.costs.dram_per_byte / other.dram_per_byte, 1, 0.02);
  EXPECT_NEAR(fit.costs.load_latency / other.load_latency, 1, 0.02);
}

TEST(Calibrate, BadFilesAreRefusedAndLeftAlone) {
  const Program kernjit;
  const std::string header = read_file(kRoot / "compiler/ops/gemm/costs.hpp");
  write_file(kernjit / "costs.hpp", header);
  write_file(kernjit / "other.hpp", "double launch = 1;\n");
  write_file(kernjit / "none.json", R"({"device": "H100", "products": []})");
  write_file(kernjit / "cut.json", R"({"device": "H1)");
  for (const auto& [timings, costs, cause] : {std::array{"none.json", "other.hpp", "other.hpp has 1 costs"},
                                              {"none.json", "costs.hpp", "the timings are empty"},
                                              {"cut.json", "costs.hpp", "cut.json holds no timings"},
                                              {"absent.json", "costs.hpp", "absent.json cannot be read"}}) {
    const Outcome outcome = kernjit({"calibrate", "--refit", "--timings", timings, "--costs", costs});
    EXPECT_EQ(outcome.status, 2) << cause;
    EXPECT_TRUE(holds(outcome.err, cause));
  }
  EXPECT_EQ(read_file(kernjit / "costs.hpp"), header);
  EXPECT_EQ(read_file(kernjit / "other.hpp"), "double launch = 1;\n");
}

}  // namespace
}  // namespace jit::test
