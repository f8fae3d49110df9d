#include "tests/kernels/gemm/plans_fixture.hpp"
#include "tests/support/compiles.hpp"

namespace jit::test {
namespace {

using enum DType;

class GemmPlans : public GemmPlansFixture {
 protected:
  // Each plan is exact on small integers. On data that rounds, batch_invariant makes them agree in every bit.
  static void check_plans(const GemmSpec& spec, const Features& features,
                          const std::vector<double>& counts = {}) {
    const std::set<std::string> plans = plans_with(spec, features);
    const HostTensors rounding = make_inputs(spec, {.counts = counts, .data = Data::normal});
    std::optional<HostTensor> first;
    for (const std::string& plan : plans) {
      SCOPED_TRACE(plan);
      Runtime tuned = runtime_with(spec, plan);
      check(spec, {.counts = counts}, tuned);
      if (!spec.batch_invariant || plans.size() == 1) continue;
      const HostTensor out = multiply(spec, rounding, tuned);
      if (first) {
        EXPECT_TRUE(out == *first) << "the bits differ from the last plan's";
      }
      first = out;
    }
  }

  static void check_families(GemmSpec spec, const std::vector<double>& counts = {}) {
    if (target() == Target::sm_90a) {
      check_plans(spec,
                  {WITH(tile.split > 2), WITH(tile.split > 1 && tile.swap),
                   WITH(tile.split > 1 && !tile.swap), WITH(tile.split > 1 && tile.cluster() > tile.split)},
                  counts);
    }
    spec.batch_invariant = true;
    check_plans(
        spec,
        {WITH(tile.swap && tile.panels > 0), WITH(tile.swap && tile.right > 128), WITH(tile.panels == 0),
         WITH(!tile.swap && tile.warpgroups > 1), WITH(tile.teams > 1), WITH(tile.cluster_m > 1),
         WITH(tile.cluster_n > 1), WITH(tile.resident > 1), WITH(!tile.swap && tile.panels > 1),
         WITH(tile.mma_tiles > 1), WITH(tile.pieces > 1 || tile.defer), WITH(tile.warpgroups == 3)},
        counts);
  }

  // The features, among the tiles that have `trait` in this spec.
  static Features only_where(const Spec& spec, auto trait, Features features) {
    for (Feature& feature : features) {
      feature = [spec, trait, feature](const GemmTile& tile) {
        return feature(tile) && (tile.*trait)(dynamic_cast<const Gemm&>(*spec.parsed().op));
      };
    }
    return features;
  }

  // Odd numbers of tiles leave a block of a cluster with none. K is seven steps, the last a short one.
  static constexpr std::int64_t kFew = 43, kMany = 299, kN = 328, kK = 784;

  static GemmSpec fast_rowwise(std::int64_t m) {
    GemmSpec spec = gemm_of({m, kK}, {kN, kK});
    spec.fast_accum = true;
    spec.bias = {bf16};
    return spec;
  }

  static GemmSpec masked(std::int64_t m) {
    GemmSpec spec = gemm_of({3, m, kK}, {3, 200, kK});
    spec.row_counts = {i32};
    spec.fast_accum = true;
    return spec;
  }

  static GemmSpec blockwise(std::int64_t m, std::int64_t b_rows) {
    return gemm_of({m, kK}, {kN, kK}, per_block(1, 128, "gemm"), per_block(b_rows), f16);
  }

  static GemmSpec gated(GemmSpec spec, std::int64_t columns) {
    spec.b.shape[0] = 2 * columns;
    spec.activation = "swiglu";
    return spec;
  }

  static GemmSpec with_epilogue(GemmSpec spec, bool halves) {
    const Size rows = spec.a.shape.end()[-2];
    const auto columns = std::get<std::int64_t>(spec.b.shape.end()[-2]) / (halves ? 2 : 1);
    spec.epilogue = halves ? reference::kGatedEpilogue : reference::kPlainEpilogue;
    spec.inputs = {
        {"by_column", {f32, {columns}}}, {"r", {bf16, {rows, columns}}}, {"by_row", {f16, {rows, 1}}}};
    return spec;
  }

  static GemmSpec stacked(std::int64_t m) {
    return gemm_of({m, kK}, {4, 200, kK}, per_block(1), per_block(128));
  }
};

TEST_P(GemmPlans, FastRowwiseWithFewRows) { check_families(fast_rowwise(kFew)); }
TEST_P(GemmPlans, FastRowwiseWithManyRows) { check_families(fast_rowwise(kMany)); }
TEST_P(GemmPlans, PreciseRowwiseWithFewRows) {
  check_families(gemm_of({kFew, kK}, {kN, kK}, per_row(), per_row(), f32));
}
TEST_P(GemmPlans, PreciseRowwiseWithManyRows) { check_families(gemm_of({kMany, kK}, {kN, kK})); }
TEST_P(GemmPlans, Blocks1d2dWithFewRows) { check_families(blockwise(kFew, 128)); }
TEST_P(GemmPlans, Blocks1d2dWithManyRows) { check_families(blockwise(kMany, 128)); }
TEST_P(GemmPlans, Blocks1d1dWithFewRows) { check_families(blockwise(kFew, 1)); }
TEST_P(GemmPlans, Blocks1d1dWithManyRows) { check_families(blockwise(kMany, 1)); }
TEST_P(GemmPlans, StackedWithFewRows) { check_families(stacked(80), {5, 0, 67, 3}); }
TEST_P(GemmPlans, StackedWithManyRows) { check_families(stacked(500), {299, 0, 17, 150}); }
TEST_P(GemmPlans, MaskedWithFewRows) { check_families(masked(kFew), {kFew, 0, 17}); }
TEST_P(GemmPlans, MaskedWithManyRows) { check_families(masked(kMany), {130, 0, kMany}); }

TEST_P(GemmPlans, SwigluWithFewRows) { check_families(gated(fast_rowwise(kFew), 168)); }
TEST_P(GemmPlans, SwigluWithManyRows) { check_families(gated(fast_rowwise(kMany), 168)); }
TEST_P(GemmPlans, SwigluOfBlocksWithFewRows) { check_families(gated(blockwise(kFew, 128), 256)); }
TEST_P(GemmPlans, SwigluOfBlocksWithManyRows) { check_families(gated(blockwise(kMany, 128), 192)); }

TEST_P(GemmPlans, EpilogueWithFewRows) { check_families(with_epilogue(fast_rowwise(kFew), false)); }
TEST_P(GemmPlans, EpilogueWithManyRows) { check_families(with_epilogue(blockwise(kMany, 128), false)); }
TEST_P(GemmPlans, EpilogueOfMaskedBatches) {
  check_families(with_epilogue(masked(kMany), false), {130, 0, kMany});
}
TEST_P(GemmPlans, GatedEpilogueOfStackedGroups) {
  GemmSpec spec = stacked(500);
  spec.b.shape[1] = 208;
  check_families(with_epilogue(spec, true), {299, 0, 17, 150});
}

// Wide tiles load the residual after the mainloop, in eights unless they are swapped. The widest cannot hold
// it.
TEST_P(GemmPlans, AResidualInWideTiles) {
  check_plans(with_epilogue(fast_rowwise(kMany), false),
              {WITH(!tile.swap && tile.right == 192 && tile.mma_tiles == 1),
               WITH(!tile.swap && tile.right == 96 && tile.mma_tiles == 2),
               WITH(tile.swap && tile.right == 208), WITH(tile.mma_tiles * tile.right == 384)});
}

TEST_P(GemmPlans, BlocksOf64AlongK) {
  check_families(gemm_of({kMany, kK}, {kN, kK}, per_block(1, 64, "gemm"), per_block(64, 64)));
}
TEST_P(GemmPlans, BlocksOf64BesideBlocksOf128) {
  check_families(gemm_of({kFew, kK}, {kN, kK}, per_block(1), per_block(128, 64)));
}

// TMA adds the panels to the output.
TEST_P(GemmPlans, WeightGradient) {
  GemmSpec spec = gemm_of({kMany, kK}, {kN, kK}, per_block(1, 128, "gemm"), per_block(1, 128, "gemm"), f32);
  spec.accumulate = true;
  check_plans(spec, {WITH(tile.panels > 0 && tile.split == 1), WITH(tile.panels > 0 && tile.split > 1),
                     WITH(tile.panels > 0 && tile.mma_tiles > 1), WITH(tile.panels == 0)});
}

// A round is deferred only where a block has several tiles.
TEST_P(GemmPlans, DeferredStores) {
  GemmSpec spec = gemm_of({2100, 144}, {2312, 144});
  spec.fast_accum = true;
  check_plans(spec, {WITH(tile.defer && tile.swap), WITH(tile.defer && !tile.swap)});
}

TEST_P(GemmPlans, DeferredStoresUnderANamedKOfAnyLength) {
  GemmSpec spec = gemm_of({kMany, "K"}, {kN, "K"});
  spec.fast_accum = true;
  spec.bias = {f32};  // So that an empty sum is no run of zeros.
  spec.dims["K"].multiple_of = 16;
  for (const std::string& plan : plans_with(spec, {WITH(tile.defer && tile.swap && tile.warpgroups == 2),
                                                   WITH(tile.defer && !tile.swap && tile.warpgroups == 2)})) {
    SCOPED_TRACE(plan);
    Runtime tuned = runtime_with(spec, plan);
    for (const int k : {0, 16, 768, 784, 1552}) check(spec, {{{"K", k}}}, tuned);
  }
}

// A step holds its stage until the next has landed, and a tile's first and last steps have no neighbour.
TEST_P(GemmPlans, ScalesAreReadAheadInShortTilesAndRings) {
  for (const std::int64_t k : {16, 144, 528}) {
    GemmSpec spec = gemm_of({kMany, k}, {kN, k}, per_block(1, 128, "gemm"), per_block(128));
    spec.batch_invariant = true;
    check_plans(spec, only_where(spec, &GemmTile::reads_ahead,
                                 {WITH(tile.stages == 3), WITH(tile.swap && tile.cluster_n > 1),
                                  WITH(tile.teams > 1), WITH(tile.pieces > 1 && tile.warpgroups > 1)}));
  }
}

// K is about as short as that allows, and the last rows leave the second warpgroup with none.
TEST_P(GemmPlans, TheFirstWarpgroupLeads) {
  for (const std::int64_t k : {768, 784, 1040}) {
    GemmSpec spec = gemm_of({kMany, k}, {kN, k});
    spec.fast_accum = spec.batch_invariant = true;
    check_plans(spec, only_where(spec, &GemmTile::stagger_steps,
                                 {WITH(tile.stages == 3), WITH(tile.swap && tile.cluster_n > 1),
                                  WITH(!tile.swap && tile.cluster_m > 1), WITH(tile.defer),
                                  WITH(tile.mma_tiles > 1)}));
  }
}

// One binary meets each of its heights, with a last tile that is full, ragged or empty. The taller tile
// stores two panels, of which only the second shrinks. A row too many would land in the next tile or batch.
TEST_P(GemmPlans, TilesShrinkToShareTheRowsEvenly) {
  GemmSpec spec = gemm_of({2, "M", kK}, {2, 72, kK});
  spec.fast_accum = true;
  spec.dims["M"].max = 640;
  for (const int most : {80, 160}) {
    Features features = {WITH(tile.panels == 0 && tile.split == 1),
                         WITH(tile.panels > 0 && tile.split > 1),
                         WITH(tile.panels > 0 && tile.cluster_m > 1),
                         WITH(tile.panels > 0 && tile.cluster_n > 1),
                         WITH(tile.defer && tile.warpgroups > 1),
                         WITH(tile.teams > 1),
                         WITH(tile.mma_tiles > 1)};
    for (Feature& feature : features)
      feature = [=](const GemmTile& tile) { return tile.m() == most && feature(tile); };
    for (const std::string& plan : plans_with(spec, only_where(spec, &GemmTile::spare_eights, features))) {
      SCOPED_TRACE(plan);
      Runtime tuned = runtime_with(spec, plan);
      for (const int rows : {3, 2 * most - 48, 2 * most - 37, 2 * most - 16, 2 * most - 1, 4 * most - 75})
        check(spec, {{{"M", rows}}}, tuned);
    }
  }
}

TEST_P(GemmPlans, ShrunkenTilesEvaluateEpilogues) {
  check_plans(
      with_epilogue(fast_rowwise(kMany), false),
      {WITH(tile.swap && tile.right == 176 && tile.panels > 0), WITH(tile.swap && tile.right == 128)});
  check_plans(gated(fast_rowwise(kMany), 168), {WITH(tile.swap && tile.right == 176 && tile.panels > 0),
                                                WITH(tile.swap && tile.right == 128)});
}

// Three tiles of 160 would be full. A cluster of two makes them four, of which the last is ragged.
TEST_P(GemmPlans, ShrunkenTilesOfAConstantMWriteEachRowOnce) {
  GemmSpec spec = fast_rowwise(480);
  check_plans(spec, {WITH(tile.swap && tile.right == 160 && tile.cluster_m == 2 && tile.panels > 0)});
  spec.out = {f32};
  spec.accumulate = true;
  check_plans(spec, {WITH(tile.swap && tile.right == 160 && tile.cluster_m == 2),
                     WITH(tile.swap && tile.right == 176)});
}

TEST_P(GemmPlans, WideSplitsAddTheBiasOnce) {
  GemmSpec spec = gemm_of({5, 2064}, {131, 2064}, per_block(1), per_row());
  spec.bias = {f32};
  spec.accumulate = spec.constant_weights = true;
  check_plans(spec, {WITH(tile.split == 5), WITH(tile.split == 7), WITH(tile.split == 8)});
}

// A thread's eight columns straddle two scales, although the tile's width is a multiple of the block's.
TEST_P(GemmPlans, BlocksOfTwelveRows) {
  check_plans(gemm_of({kMany, 272}, {kN, 272}, per_block(12), per_block(12)),
              {WITH(tile.n() == 48), WITH(tile.n() == 96), WITH(tile.swap && tile.m() == 48)});
}

KJ_TEST_ON_EACH_TARGET(GemmPlans);

// The loop of a narrow tile is unrolled. That of a wide one would spill, or have its wgmmas serialized.
TEST(GemmPlansCompile, PromotingTilesWithAnOddNumberOfSteps) {
  for (const Spec& spec :
       {Spec(gemm_of({"M", 2688}, {4096, 2688})),
        Spec(gemm_of({"M", 2688}, {4096, 2688}, per_block(1, 128, "gemm"), per_block(128)))}) {
    const auto& op = dynamic_cast<const Gemm&>(*spec.parsed().op);
    std::set<std::tuple<int, int, bool>> shapes;
    for (const GemmTile& tile : offered_tiles(op)) {
      if (tile.swap || tile.warpgroups != 2 || tile.cluster() > 1 || tile.mma_tiles * tile.right < 192)
        continue;
      if (shapes.emplace(tile.mma_tiles, tile.right, tile.pairs_steps(op)).second)
        expect_compiles_cleanly(spec, wgmma_plan(op, tile), Target::sm_90a);
    }
    EXPECT_GE(shapes.size(), 4);
  }
}

}  // namespace
}  // namespace jit::test
