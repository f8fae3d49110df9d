#include <cmath>

#include "compiler/plan/planner.hpp"
#include "tests/kernels/gemm/plans_fixture.hpp"
#include "tests/kernels/quantize/fixture.hpp"
#include "tests/support/compiles.hpp"
#include "tests/support/errors.hpp"

// GEMMs whose result leaves as FP8.
namespace jit::test {
namespace {

using enum DType;

GemmSpec cast_by(GemmSpec spec, RecipeSpec recipe) {
  spec.out = {};
  spec.recipe = std::move(recipe);
  return spec;
}

GemmSpec gated(GemmSpec spec) {
  spec.activation = "swiglu";
  return spec;
}

class GemmCast : public GemmPlansFixture {
 protected:
  // Against quantize, of the same GEMM's bf16 result with zeros in the rows of no group. With `features`, a
  // plan that has each runs in place of the planner's.
  static void check(const GemmSpec& plain, const RecipeSpec& recipe, const GemmInputs& wanted = {},
                    const Features& features = {}) {
    const Spec spec = cast_by(plain, recipe);
    SCOPED_TRACE(spec.canonical());
    HostTensors inputs = make_inputs(plain, wanted);
    inputs.erase("out");
    const HostTensor result = run(Spec(plain).canonical(), inputs).at("out");

    HostTensors for_quantize = {{"x", result}};
    if (recipe.preset == "static") inputs["out_scale"] = for_quantize["scale"] = scalar(0.75);
    if (recipe.preset == "te_delayed") inputs["multiplier"] = for_quantize["multiplier"] = scalar(0.3);
    const QuantizeSpec second{{bf16, {result.shape.begin(), result.shape.end()}}, recipe};
    const HostTensors want = run(Spec(second).canonical(), for_quantize);
    const bool grouped = !wanted.counts.empty();
    if (features.empty()) return expect_same(run(spec.canonical(), inputs), want, grouped);
    for (const std::string& plan : plans_with(spec, features)) {
      SCOPED_TRACE(plan);
      Runtime tuned = runtime_with(spec, plan);
      expect_same(tools::run_spec(tuned, spec, inputs), want, grouped);
    }
  }

  static void expect_same(const HostTensors& got, const HostTensors& want, bool grouped) {
    EXPECT_TRUE(got.at("out") == want.at("q"));
    if (want.contains("amax")) {
      EXPECT_TRUE(got.at("amax") == want.at("amax"));
    }
    if (!want.contains("scale")) return;
    const std::vector<double> scales = values_of(got.at("out_scale")), all = values_of(want.at("scale"));
    ASSERT_EQ(got.at("out_scale").shape, want.at("scale").shape);
    // A row of no group may keep the zero that its scale began as.
    const double of_zeros = grouped ? all.back() : NAN;
    for (size_t i = 0; i < all.size(); ++i)
      ASSERT_TRUE(scales[i] == all[i] || (scales[i] == 0 && all[i] == of_zeros)) << "scale " << i;
  }
};

TEST_P(GemmCast, EachPresetGivesTheBitsOfQuantize) {
  for (const char* preset :
       {"vllm_group", "te_1x128", "static", "te_delayed", "fbgemm_row", "te_current", "te_128x128"})
    check(gemm_of({150, 144}, {328, 144}), {preset});
}

TEST_P(GemmCast, GatedWithBlockScalesAndAnyRows) {
  const GemmSpec spec = gated(gemm_of({"M", 384}, {2 * 264, 384}, per_block(1), per_block(128)));
  for (const std::int64_t rows : {0, 3, 131}) {
    for (const char* preset : {"te_1x128", "te_delayed", "mslk_row"}) check(spec, {preset}, {{{"M", rows}}});
  }
  check(spec, {.preset = "vllm_group", .format = e5m2, .scale_layout = "gemm"}, {{{"M", 5}}});
}

TEST_P(GemmCast, EachFamilyOfTiles) {
  GemmSpec rowwise = gemm_of({299, 784}, {2 * 328, 784});
  rowwise.fast_accum = true;
  const GemmSpec blockwise = gemm_of({299, 784}, {512, 784}, per_block(1), per_block(128));
  const Features features = {WITH(tile.split > 1),
                             WITH(tile.warpgroups > 1),
                             WITH(tile.teams > 1),
                             WITH(tile.mma_tiles > 1),
                             WITH(tile.cluster_m > 1),
                             WITH(tile.cluster_n > 1),
                             WITH(tile.right == 256),
                             WITH(tile.right == 64),
                             WITH(tile.right == 64 && tile.split > 1),
                             WITH(tile.right == 64 && tile.warpgroups > 1),
                             WITH(tile.right == 64 && tile.mma_tiles > 1)};
  for (const auto& [plain, preset] :
       {std::pair{gated(rowwise), "vllm_group"}, {rowwise, "te_delayed"}, {blockwise, "te_1x128"}})
    check(plain, {preset}, {}, features);
}

// So many columns that each cluster takes several tiles, and the last one is mostly past the edge.
TEST_P(GemmCast, SwappedTiles) {
  const Features features = {WITH(tile.swap && tile.right == 16),    WITH(tile.swap && tile.right == 24),
                             WITH(tile.swap && tile.warpgroups > 1), WITH(tile.swap && tile.resident > 1),
                             WITH(tile.swap && tile.split == 2),     WITH(tile.swap && tile.split > 2)};
  for (const std::int64_t columns : {264, target() == Target::cpu ? 8 : 40008}) {
    const GemmSpec plain = gemm_of({21, 784}, {2 * columns, 784}, per_block(1), per_block(128));
    for (const auto& [gemm, preset] :
         {std::pair{gated(plain), "vllm_group"}, {plain, "te_1x128"}, {plain, "te_delayed"}})
      check(gemm, {preset}, {}, features);
  }
}

// The workspace holds large numbers there, which would show in a scale.
TEST_P(GemmCast, RowsOfNoGroupTakeNoPartInAScale) {
  GemmSpec masked = gemm_of({3, 40, 128}, {3, 136, 128});
  masked.row_counts = {i32};
  for (const RecipeSpec& recipe :
       {RecipeSpec{.preset = "vllm_group", .scale_layout = "plain"}, {"te_delayed"}, {"te_current"}}) {
    check(gemm_of({90, 128}, {3, 136, 128}), recipe, {.counts = {7, 0, 70}});
    check(masked, recipe, {.counts = {40, 0, 9}});
  }
}

// On a GPU, a K of 100 is off the fast path, where a quantize follows the GEMM under any recipe.
TEST_P(GemmCast, K18_TheRecipeAloneSaysWhetherRowsOfNoGroupAreWritten) {
  for (const std::int64_t depth : {128, 100}) {
    const GemmSpec plain = gemm_of({9, depth}, {2, 128, depth});
    for (const std::string preset : {"vllm_group", "static", "te_delayed", "fbgemm_row"}) {
      SCOPED_TRACE(preset);
      HostTensors inputs = make_inputs(plain, {.counts = {2, 3}});
      inputs["out"] = poisoned(e4m3, {9, 128});
      if (preset == "static") inputs["out_scale"] = scalar(0.75);
      if (preset == "te_delayed") inputs["multiplier"] = scalar(0.3);
      const std::string codes = run(Spec(cast_by(plain, {preset})).canonical(), inputs).at("out").bytes;
      EXPECT_EQ(codes.substr(640), std::string(512, preset == "fbgemm_row" ? '\0' : '\xff'));
      EXPECT_EQ(codes.find('\xff'), preset == "fbgemm_row" ? std::string::npos : 640);
    }
  }
}

TEST_P(GemmCast, OffTheFastPathAndWithAScaleForEachRowOfB) {
  check(gemm_of({70, 100}, {200, 100}), {"vllm_group"});
  check(gated(gemm_of({70, 256}, {272, 256}, per_block(1), per_block(1))), {"vllm_group"});
}

TEST_P(GemmCast, TheWorkspaceFollowsTheRows) {
  GemmSpec spec = cast_by(gemm_of({"M", 128}, {256, 128}), {"fbgemm_row"});
  const Kernel kernel = runtime().get_kernel(spec);
  EXPECT_EQ(kernel.workspace_bytes_for({{"M", 10}}), 10 * 256 * 2);
  EXPECT_TRUE(refuses([&] { kernel.workspace_bytes(); }, "workspace_bytes_for"));
  spec.dims = {{"M", {.max = 100}}};
  EXPECT_EQ(runtime().get_kernel(spec).workspace_bytes(), 100 * 256 * 2);
}

KJ_TEST_ON_EACH_TARGET(GemmCast);

TEST(GemmCastSpec, RunsAndStaticScalesTakeOneLaunchAndNoWorkspace) {
  for (const char* preset : {"vllm_group", "te_1x128", "static"}) {
    const Spec spec =
        cast_by(gated(gemm_of({"M", 4096}, {7168, 4096}, per_block(1), per_block(128))), {preset});
    for (const Target target : {Target::cpu, Target::sm_90a}) {
      EXPECT_TRUE(spec.parsed().op->workspace(target).temporaries.empty());
      for (const RowRange rows : variants_of(spec, target))
        EXPECT_EQ(plan_for(spec, target, rows).launches.size(), 1);
    }
  }
}

TEST(GemmCastSpec, TheMmaKernelTakesNoMoreSharedMemory) {
  const GemmSpec plain = gemm_of({512, 4096}, {4096, 4096});
  const auto bytes = [](const Spec& spec) {
    return plan_for(spec, Target::sm_89, {512, 512}).launches.at(0).shared_bytes;
  };
  EXPECT_EQ(bytes(cast_by(plain, {"vllm_group"})), bytes(plain));
}

TEST(GemmCastSpec, RefusesWhatCannotGoTogether) {
  const GemmSpec plain = gemm_of({8, 128}, {256, 128});
  GemmSpec adds = cast_by(plain, {"vllm_group"}), wide = adds, scaled = plain;
  adds.accumulate = true;
  wide.out = {bf16};
  scaled.out_scale = TensorSpec{};
  for (const auto& [spec, cause] :
       {std::pair{adds, "$.accumulate"}, {wide, "$.out.dtype"}, {scaled, R"(needs a "recipe")"}})
    EXPECT_TRUE(refuses([&, &spec = spec] { (void)Spec(spec); }, cause));
}

TEST(GemmCastSpec, K18_BatchInvarianceRefusesScalesThatRowsComputeTogether) {
  GemmSpec plain = gemm_of({"M", 128}, {256, 128});
  plain.batch_invariant = true;
  for (const char* preset : {"te_current", "te_128x128"})
    EXPECT_TRUE(refuses([&] { (void)Spec(cast_by(plain, {preset})); }, "$.batch_invariant"));
  for (const char* preset : {"fbgemm_row", "vllm_group", "static", "te_delayed"})
    EXPECT_NO_THROW((void)Spec(cast_by(plain, {preset})));
  GemmSpec given = cast_by(plain, {"te_current"});
  given.amax.emplace();
  EXPECT_NO_THROW((void)Spec(given));
}

TEST(GemmCastCompiles, InOneLaunchAndInTwo) {
  for (const std::int64_t rows : {8, 4096}) {
    GemmSpec rowwise = gemm_of({rows, 4096}, {7168, 4096});
    rowwise.fast_accum = true;
    const GemmSpec blockwise = gated(gemm_of({rows, 4096}, {7168, 4096}, per_block(1), per_block(128)));
    for (const Spec& spec :
         std::vector<Spec>{cast_by(blockwise, {"vllm_group"}), cast_by(gated(rowwise), {"te_1x128"}),
                           cast_by(rowwise, {"te_delayed"})})
      expect_compiles_cleanly(spec.canonical(), Target::sm_90a);
  }
  const Spec stacked = cast_by(gemm_of({300, 512}, {4, 256, 512}), {"te_current"});
  for (const Target target : {Target::sm_89, Target::sm_90a})
    expect_compiles_cleanly(stacked.canonical(), target);
}

}  // namespace
}  // namespace jit::test
