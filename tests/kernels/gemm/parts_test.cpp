#include <numeric>

#include "compiler/plan/planner.hpp"
#include "tests/kernels/gemm/plans_fixture.hpp"
#include "tests/kernels/gemm/weight_parts_case.hpp"
#include "tests/kernels/quantize/fixture.hpp"
#include "tests/support/compiles.hpp"
#include "tests/support/errors.hpp"

// GEMMs whose b is a list of matrices.
namespace jit::test {
namespace {

using enum DType;

constexpr std::int64_t kK = 784;  // Seven steps, the last a short one.
const FourBit::Kind kMxfp4, kInt4 = {"int4", 32, bf16, true};

InParts parts_of(const Size& m, const Extents& rows, ScaleSpec b_scale = per_row(), std::int64_t k = kK) {
  const ScaleSpec a_scale = b_scale.layout ? per_block(1, 128, "gemm") : per_row();
  InParts parts{gemm_of({m, k}, {std::reduce(rows.begin(), rows.end()), k}, a_scale, std::move(b_scale)),
                rows};
  parts.whole.bias = {bf16};
  parts.without_bias = 0b0010;
  return parts;
}

InParts four_bit(std::int64_t m, const Extents& rows, const FourBit::Kind& kind) {
  InParts parts = parts_of(m, rows, per_tensor(), 800);
  parts.kind = kind;
  return parts;
}

InParts with_epilogue(InParts parts, bool gated) {
  GemmSpec& spec = parts.whole;
  const Size m = spec.a.shape.end()[-2];
  const std::int64_t columns = std::get<std::int64_t>(spec.b.shape.end()[-2]) / (gated ? 2 : 1);
  spec.epilogue = gated ? reference::kGatedEpilogue : reference::kPlainEpilogue;
  spec.inputs = {{"by_column", {f32, {columns}}}, {"r", {bf16, {m, columns}}}, {"by_row", {f16, {m, 1}}}};
  return parts;
}

InParts gated(InParts parts) { return with_epilogue(std::move(parts), true); }

InParts fast(InParts parts) {
  parts.whole.fast_accum = true;
  return parts;
}

// TMA cannot read it, so a GPU takes the mma kernel.
InParts misaligned(InParts parts) {
  parts.whole.b.align = 1;
  return parts;
}

GemmSpec cast_by(GemmSpec spec, const char* preset) {
  spec.out = {};
  spec.recipe = {preset};
  return spec;
}

const Features kFp8Features = {WITH(tile.swap && tile.panels > 0 && tile.right == 96),
                               WITH(tile.swap&& tile.mma_tiles > 1),
                               WITH(tile.swap&& tile.cluster_m > 1),
                               WITH(tile.split > 1 && tile.swap),
                               WITH(tile.split > 1 && !tile.swap),
                               WITH(!tile.swap && tile.panels > 1 && tile.teams > 1),
                               WITH(!tile.swap && tile.panels == 0),
                               WITH(!tile.swap && tile.cluster_m > 1),
                               WITH(tile.cluster_n > 1 && tile.resident > 1),
                               WITH(!tile.swap && (tile.pieces > 1 || tile.defer))};
const Features kPackedFeatures = {WITH(tile.split > 1), WITH(tile.cluster_n > 1), WITH(tile.mma_tiles > 1),
                                  WITH(tile.warpgroups == 3), WITH(tile.panels > 0)};

class GemmParts : public GemmPlansFixture {
 protected:
  static void check(const InParts& parts, const GemmInputs& wanted = {}, Runtime& from = runtime()) {
    SCOPED_TRACE(Spec(parts.spec()).canonical());
    const HostTensors inputs = parts.inputs(wanted, runtime());
    parts.expect_exact(inputs, multiply(parts.spec(), inputs, from));
  }

  static void check_plans(const InParts& parts, const GemmInputs& wanted = {}) {
    for (const std::string& plan : plans_with(parts.spec(), parts.kind ? kPackedFeatures : kFp8Features)) {
      SCOPED_TRACE(plan);
      Runtime tuned = runtime_with(parts.spec(), plan);
      check(parts, wanted, tuned);
    }
  }

  // Against quantize of the bf16 result, which is itself held to the reference.
  static void check_cast(const InParts& parts, const char* preset) {
    HostTensors inputs = parts.inputs({}, runtime());
    const HostTensor result = multiply(parts.spec(), inputs);
    parts.expect_exact(inputs, result);
    inputs.erase("out");
    HostTensors for_quantize = {{"x", result}};
    if (std::string_view(preset) == "static") inputs["out_scale"] = for_quantize["scale"] = scalar(0.75);
    const QuantizeSpec second{{bf16, {result.shape.begin(), result.shape.end()}}, {preset}};
    const HostTensors want = run(Spec(second).canonical(), for_quantize);
    const Spec spec = cast_by(parts.spec(), preset);
    const Features features = {WITH(tile.swap && tile.right <= 32), WITH(tile.cluster_n > 1),
                               WITH(tile.split > 1), WITH(tile.n() == 256)};
    for (const std::string& plan : plans_with(spec, features)) {
      SCOPED_TRACE(spec.canonical() + plan);
      Runtime tuned = runtime_with(spec, plan);
      const HostTensors got = tools::run_spec(tuned, spec, inputs);
      EXPECT_TRUE(got.at("out") == want.at("q"));
      EXPECT_TRUE(!want.contains("scale") || got.at("out_scale") == want.at("scale"));
    }
  }
};

TEST_P(GemmParts, AnyRowsUnderEachKindOfScale) {
  for (const ScaleSpec& scale :
       {per_tensor(), per_row(), per_block(128), per_block(1, 128, "gemm"), per_block(24, 64)})
    check(parts_of(37, {150, 17, 0, 40}, scale, 272));
  for (const Extents& rows : {Extents{33}, {0, 33}, {0, 0}, {1, 1, 1, 1}})
    check(parts_of(5, rows, per_block(128), 144));
}

TEST_P(GemmParts, AnyNumberOfTokens) {
  for (const std::int64_t m : {0, 1, 150})
    check(parts_of("M", {576, 192, 192}, per_block(128), 576), {{{"M", m}}});
}

TEST_P(GemmParts, AScaleForTheTensorBesideScalesForRows) {
  const InParts parts = parts_of(20, {72, 40});
  HostTensors inputs = parts.inputs({}, runtime());
  inputs["b0_scale"] = tensor_of(f32, {72}, std::vector(72, 0.375));
  const HostTensors by_rows = inputs;
  GemmSpec spec = parts.spec();
  spec.b_parts[0].scale = per_tensor();
  inputs["b0_scale"] = scalar(0.375);
  parts.expect_exact(by_rows, multiply(spec, inputs));
}

TEST_P(GemmParts, EachFamilyOfTiles) {
  check_plans(parts_of(150, {192, 64, 72}, per_block(128)));
  check_plans(fast(parts_of(150, {320, 64, 64, 8}, per_tensor())));
  check_plans(parts_of(43, {128, 64, 72}, per_block(1, 128, "gemm")));
}

TEST_P(GemmParts, EachFamilyOfTilesWithOddSeamsAndAnEpilogue) {
  InParts parts = with_epilogue(parts_of(150, {137, 17, 70}), false);
  parts.whole.accumulate = true;
  check_plans(parts);
}

TEST_P(GemmParts, EachFamilyOfTilesUnderAGatedEpilogue) {
  check_plans(gated(parts_of(150, {200, 200}, per_block(128))));
  check_plans(gated(fast(parts_of(150, {264, 264}, per_tensor()))));
  check_plans(gated(parts_of(43, {77, 77}, per_block(1, 128, "gemm"))));
}

TEST_P(GemmParts, FourBitWeights) {
  check_plans(four_bit(43, {192, 64, 77}, kInt4));
  check_plans(gated(four_bit(43, {141, 141}, kMxfp4)));
  check(four_bit(3, {17, 0, 70}, kMxfp4));
}

TEST_P(GemmParts, WeightsThatTmaCannotRead) {
  for (const std::int64_t m : {9, 70}) {
    check(misaligned(parts_of(m, {70, 17, 40}, per_block(32), 200)));
    check(misaligned(gated(parts_of(m, {45, 45}, per_tensor(), 200))));
  }
}

TEST_P(GemmParts, BatchesAndGroups) {
  InParts parts{gemm_of({3, 40, 144}, {3, 136, 144}, per_block(1), per_block(128)), {64, 72}};
  parts.whole.bias = {f32};
  check(parts);
  parts.whole.a.shape = {100, 144};
  parts.whole.group_sizes = {i32};
  check(parts, {.counts = {30, 0, 61}});
  parts.rows = {68, 68};
  check(gated(parts), {.counts = {30, 0, 61}});
}

TEST_P(GemmParts, Fp8Output) {
  check_cast(parts_of(70, {128, 384, 40}, per_block(128), 272), "vllm_group");
  check_cast(parts_of(70, {128, 384, 40}, per_row(), 272), "static");
  check_cast(parts_of(70, {192, 64, 72}, per_row(), 272), "vllm_group");
  check_cast(gated(parts_of(70, {264, 264}, per_block(128), 272)), "vllm_group");
  check_cast(gated(four_bit(9, {264, 264}, kInt4)), "vllm_group");
}

KJ_TEST_ON_EACH_TARGET(GemmParts);

TEST(GemmPartsSpec, CompilesCleanly) {
  for (const std::int64_t m : {1, 4096}) {
    for (const InParts& parts : {parts_of(m, {4096, 1024, 1024}, per_block(128), 4096),
                                 gated(fast(parts_of(m, {12288, 12288}, per_row(), 4096)))}) {
      for (const Target target : {Target::sm_89, Target::sm_90a})
        expect_compiles_cleanly(Spec(parts.spec()).canonical(), target);
    }
  }
}

TEST(GemmPartsSpec, TakesOneLaunchUnlessASeamCutsARunOfFp8Output) {
  const auto launches = [](const GemmSpec& spec) {
    return plan_for(spec, Target::sm_90a, {64, 64}).launches.size();
  };
  EXPECT_EQ(launches(parts_of(64, {17, 40}).spec()), 1);
  EXPECT_EQ(launches(cast_by(parts_of(64, {128, 40}).spec(), "vllm_group")), 1);
  EXPECT_EQ(launches(cast_by(gated(parts_of(64, {77, 77})).spec(), "vllm_group")), 1);
  EXPECT_EQ(launches(cast_by(parts_of(64, {192, 64}).spec(), "vllm_group")), 2);
}

TEST(GemmPartsSpec, RefusesPartsThatDoNotGoTogether) {
  const auto refused = [](const auto& change, const char* message) {
    GemmSpec spec = parts_of(8, {32, 16, 16}, per_block(128), 128).spec();
    change(spec, spec.b_parts[2]);
    EXPECT_TRUE(refuses([&] { static_cast<void>(Spec(spec)); }, message));
  };
  refused([](auto&, auto& part) { part.codes.dtype = e5m2; }, "this has e5m2, and another e4m3");
  refused([](auto&, auto& part) { part = {.packing = kMxfp4.packing({16, 128})}; }, "this has mxfp4");
  refused([](auto&, auto& part) { part.scale = per_row(); }, "$.b[2].scale");
  refused([](auto&, auto& part) { part.bias = {f32}; }, "this has f32, and another bf16");
  refused([](auto&, auto& part) { part.codes.shape = {16, 256}; }, "its K is 256");
  refused([](auto&, auto& part) { part.codes.shape = {"N", 128}; }, "a number, and not a name");
  refused([](auto& spec, auto&) { spec.b_parts.resize(5); }, "1 to 4");
  refused([](auto& spec, auto&) { spec.bias = {f32}; }, "each part has its own");
  refused([](auto& spec, auto&) { spec.b = {e4m3, {64, 128}}; }, "give b_parts or b");
  refused([](auto& spec, auto&) { spec.activation = "swiglu"; }, "two, with as many rows each");
  refused([](auto& spec, auto&) { spec.k_ends = {i32, {2}}; }, "one matrix");
  refused([](auto& spec, auto&) { spec.epilogue = "y + b0", spec.inputs = {{"b0", {f32, {1}}}}; },
          "$.inputs.b0");
}

}  // namespace
}  // namespace jit::test
