#include <cmath>
#include <set>

#include "compiler/emit/emit.hpp"
#include "compiler/ops/gemm/cost.hpp"
#include "compiler/ops/gemm/table.hpp"
#include "compiler/plan/planner.hpp"
#include "tests/kernels/gemm/fixture.hpp"
#include "tests/support/errors.hpp"

// Which plan each number of rows gets.
namespace jit::test {
namespace {

constexpr Target kHopper = Target::sm_90a;

GemmSpec rowwise(i64 n, i64 k) {
  GemmSpec spec = gemm_of({"M", k}, {n, k});
  spec.fast_accum = true;
  return spec;
}

GemmSpec blockwise(i64 n, i64 k) {
  return gemm_of({"M", k}, {n, k}, per_block(1, 128, "gemm"), per_block(128));
}

GemmSpec masked(i64 capacity, std::optional<i64> expected_rows) {
  GemmSpec spec = gemm_of({32, capacity, 7168}, {32, 4096, 7168}, per_block(1), per_block(128));
  spec.row_counts = {DType::i32};
  spec.expected_rows = expected_rows;
  return spec;
}

const Gemm& op_of(const Spec& spec) { return dynamic_cast<const Gemm&>(*spec.parsed().op); }

RowRange range_of(const Spec& spec, i64 rows) {
  const std::vector<RowRange> ranges = variants_of(spec, kHopper);
  return *std::ranges::lower_bound(ranges, rows, {}, &RowRange::max);
}

GemmTile tile_for(const Spec& spec, i64 rows) {
  const std::string name = chosen_candidate(spec, kHopper, range_of(spec, rows)).name;
  return wgmma_tile_named(op_of(spec), name.substr(name.find(' ') + 1)).value();
}

Source source_for(const Spec& spec, RowRange rows) {
  return emit(spec, plan_for(spec, kHopper, rows), kHopper);
}

TEST(GemmTable, TheBoundsOfANamedDepthChangeNoPlan) {
  const auto plan_with_least = [](i64 depth) {
    GemmSpec spec = gemm_of({7168, "K"}, {4096, "K"});
    spec.fast_accum = true;
    spec.dims = {{"K", {.min = depth, .multiple_of = 16}}};
    return tile_for(spec, 7168).name();
  };
  EXPECT_EQ(plan_with_least(0), plan_with_least(16));
}

TEST(GemmTable, TheManyTilesOfExpertsAreScheduledDynamically) {
  GemmSpec stacked = gemm_of({2048, 7168}, {256, 4096, 7168}, per_block(1), per_block(128));
  stacked.group_sizes = {DType::i32};
  EXPECT_TRUE(tile_for(stacked, 2048).schedules_dynamically());
  EXPECT_TRUE(tile_for(masked(4096, 8), 4096).schedules_dynamically());
}

TEST(GemmTable, AllRowCountsShareAFewBinaries) {
  for (const Spec& spec :
       std::vector<Spec>{rowwise(2560, 8192), rowwise(64, 128), blockwise(24576, 1536),
                         gemm_of({"M", 2048}, {32, 7168, 2048}), gemm_of({16, "M", 128}, {16, 512, 128})}) {
    std::set<std::string> keys;
    i64 next = 0;
    for (const RowRange rows : variants_of(spec, kHopper)) {
      EXPECT_EQ(rows.min, next);
      next = rows.max + 1;
      keys.insert(cache_key(spec, source_for(spec, rows)));
    }
    EXPECT_GT(next, kMaxElements);
    EXPECT_GT(keys.size(), 1) << spec.canonical();
    EXPECT_LE(keys.size(), 24) << spec.canonical();
  }
}

// Or a cache made for some bounds would miss under others.
TEST(GemmTable, BoundsOfTheRowsChangeNoChoice) {
  const Spec open = rowwise(8192, 5376);
  for (const i64 rows : {1, 160, 300, 3000}) {
    GemmSpec bounded = rowwise(8192, 5376);
    bounded.dims["M"] = {rows, rows};
    EXPECT_EQ(tile_for(bounded, rows).name(), tile_for(open, rows).name());
  }
}

TEST(GemmTable, ByTheModelItIsNearTheBestTileOfEachRowCount) {
  for (const Spec& spec :
       std::vector<Spec>{rowwise(2560, 8192), rowwise(8192, 5376), blockwise(7168, 2048)}) {
    double logs = 0;
    int count = 0;
    for (i64 rows = 1; rows < 16384; rows += rows / 4 + 1, ++count) {
      const double chosen = TileModel(op_of(spec), tile_for(spec, rows)).cost({op_of(spec), rows});
      const double ratio = chosen / ranked_candidates(spec, kHopper, {rows, rows}).at(0).cost;
      EXPECT_LT(ratio, 1.15) << rows << " rows of " << spec.canonical();
      logs += std::log(ratio);
    }
    EXPECT_LT(logs / count, 0.02) << spec.canonical();
  }
}

// The table passes over tiles by this bound.
TEST(GemmTable, MoreRowsNeverCostMuchLess) {
  for (const Spec& spec : std::vector<Spec>{rowwise(1280, 8192), blockwise(7168, 512), masked(256, 20)}) {
    for (const GemmTile& tile : offered_tiles(op_of(spec))) {
      const TileModel model(op_of(spec), tile);
      double most = 0;
      for (i64 rows = 8; rows < 16384; rows += rows / 8) {
        const GemmProblem problem(op_of(spec), rows);
        if (!suits(tile, problem)) continue;
        most = std::max(most, model.cost(problem));
        ASSERT_LE(most, kMostCostDrop * model.cost(problem)) << rows << " rows in " << tile.name();
      }
    }
  }
}

TEST(TileHeight, IsTheLeastThatTakesNoMoreClusters) {
  for (const TileHeight height : {TileHeight{64, 40, 1}, {160, 136, 2}, {256, 232, 1}, {128, 128, 2}}) {
    const auto clusters = [&](i64 rows, int each) { return ceil_div(rows, i64{each} * height.cluster_m); };
    EXPECT_EQ(height.at(0), height.most);
    for (i64 rows = 1; rows <= 1 << 30; rows += rows / 500 + 1) {
      int least = height.most;
      while (least > height.least && clusters(rows, least - 8) == clusters(rows, height.most)) least -= 8;
      ASSERT_EQ(height.at(rows), least) << rows;
    }
  }
}

TEST(ExpectedRows, PlanGroupsForWhatTheyHoldAndNotForTheirCapacity) {
  EXPECT_GE(tile_for(masked(4096, std::nullopt), 4096).m(), 128);
  EXPECT_LE(tile_for(masked(4096, 10), 4096).m(), 64);

  GemmSpec stacked = gemm_of({"M", 7168}, {32, 4096, 7168}, per_block(1), per_block(128));
  EXPECT_GE(tile_for(stacked, 32768).m(), 128);
  stacked.expected_rows = 10;
  EXPECT_LE(tile_for(stacked, 32768).m(), 64);
}

TEST(ExpectedRows, AreRoundedSoThatADriftingHintMakesFewSpecs) {
  std::set<std::string> hashes;
  for (i64 rows = 129; rows <= 256; ++rows) hashes.insert(Spec(masked(4096, rows)).hash());
  EXPECT_EQ(hashes.size(), 4);
  const Spec spec = masked(4096, 129);
  EXPECT_EQ(Spec::parse(spec.canonical()).hash(), spec.hash());
}

TEST(ExpectedRows, NeedGroupsAndACount) {
  GemmSpec dense = rowwise(64, 128);
  dense.expected_rows = 8;
  EXPECT_TRUE(refuses([&] { return Spec(dense); }, "needs group_sizes or row_counts"));
  EXPECT_TRUE(refuses([] { return Spec(masked(64, -1)); }, "$.expected_rows"));
}

TEST(GemmNames, TellLayersAndPlansApartInAProfile) {
  const auto symbol = [](const Spec& spec, i64 rows) {
    return source_for(spec, range_of(spec, rows)).symbols.at(0);
  };
  EXPECT_TRUE(holds(symbol(blockwise(7168, 2048), 1), "kernjit_gemm_wgmma_n7168_k2048_1x128_128x128_bf16_"));
  EXPECT_TRUE(holds(symbol(rowwise(1280, 8192), 1), "_n1280_k8192_row_row_fast_bf16_"));
  EXPECT_TRUE(holds(symbol(masked(256, 8), 256), "_g32_m256_n4096_k7168_"));
  EXPECT_NE(symbol(rowwise(1280, 8192), 1), symbol(rowwise(1280, 8192), 4096));
}

}  // namespace
}  // namespace jit::test
