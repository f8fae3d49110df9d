#include "compiler/spec/hash.hpp"
#include "tests/kernels/gemm/four_bit_case.hpp"
#include "tests/kernels/gemm/plans_fixture.hpp"

// 16-bit tokens, and scales in blocks of 32. The Python tests have data whose sums round.
namespace jit::test {
namespace {

using enum DType;

const FourBit::Kind kNvfp4 = {"nvfp4", 16, e4m3};

ScaleSpec exponents(std::int64_t rows) {
  return {.block = std::array<std::int64_t, 2>{rows, 32}, .dtype = u8};
}

GemmSpec wide(DType tokens, std::vector<Size> a, DType weights, std::vector<Size> b, ScaleSpec b_scale = {}) {
  GemmSpec spec = gemm_of(std::move(a), std::move(b), {}, std::move(b_scale), bf16);
  spec.a.dtype = tokens;
  spec.b.dtype = weights;
  return spec;
}

GemmSpec gated(GemmSpec spec) {
  const Size rows = spec.a.shape.end()[-2], columns = std::get<std::int64_t>(spec.b.shape.end()[-2]) / 2;
  spec.epilogue = reference::kGatedEpilogue;
  spec.inputs = {
      {"by_column", {f32, {columns}}}, {"r", {bf16, {rows, columns}}}, {"by_row", {f16, {rows, 1}}}};
  return spec;
}

class Wide : public GemmPlansFixture {
 protected:
  static std::set<std::string> plans_of(const GemmSpec& spec) {
    return plans_with(spec, {WITH(tile.split > 2), WITH(tile.cluster_m > 1), WITH(tile.cluster_n > 1),
                             WITH(tile.mma_tiles > 1), WITH(tile.right > 96), WITH(tile.resident > 1),
                             WITH(tile.right == 8), WITH(tile.swap && tile.right == 96),
                             WITH(tile.teams > 1 || tile.warpgroups == 3)});
  }

  static void check_plans(const GemmSpec& spec, const GemmInputs& wanted = {}) {
    for (const std::string& plan : plans_of(spec)) {
      SCOPED_TRACE(plan);
      Runtime tuned = runtime_with(spec, plan);
      check(spec, wanted, tuned);
    }
  }

  // The spec has FP8 weights of one scale, whose place the 4-bit ones take.
  static void check_plans(const GemmSpec& spec, const FourBit::Kind& kind, const GemmInputs& wanted = {}) {
    const FourBit weights(kind, spec.b.shape);
    GemmSpec packed = spec;
    packed.b = {};
    packed.b_scale = {};
    packed.b_packing = weights.packing();
    const HostTensors inputs = make_inputs(spec, wanted);
    for (const std::string& plan : plans_of(packed)) {
      SCOPED_TRACE(Spec(packed).canonical() + plan);
      Runtime tuned = runtime_with(packed, plan);
      expect_exact(spec, weights.widened_in(inputs, "b"),
                   multiply(packed, weights.packed_in(inputs, "b", runtime()), tuned));
    }
  }
};

// The last step of K ends in its first strip, or in its second.
TEST_P(Wide, PlansWith16BitWeights) {
  GemmSpec spec = wide(bf16, {150, 808}, bf16, {328, 808});
  spec.bias = {bf16};
  check_plans(spec);
  check_plans(gated(wide(f16, {150, 456}, f16, {4, 208, 456})), {.counts = {70, 0, 3, 60}});
}

TEST_P(Wide, PlansWithFp8Weights) {
  check_plans(wide(f16, {43, 816}, e5m2, {331, 816}, per_row()));
  check_plans(wide(bf16, {43, 736}, e4m3, {331, 736}, per_block(32, 32)));
  check_plans(gated(wide(bf16, {150, 384}, e4m3, {4, 208, 384}, exponents(1))), {.counts = {70, 0, 3, 60}});
}

TEST_P(Wide, PlansWith4BitWeights) {
  check_plans(wide(bf16, {43, 784}, e4m3, {331, 784}, per_tensor()), kNvfp4);
  check_plans(wide(f16, {43, 800}, e4m3, {331, 800}, per_tensor()), FourBit::Kind());
  const GemmSpec grouped = gated(wide(bf16, {150, 384}, e4m3, {4, 198, 384}, per_tensor()));
  for (const FourBit::Kind& kind : {FourBit::Kind(), {"int4", 32, bf16, true}, {"int4", 128, f16}})
    check_plans(grouped, kind, {.counts = {70, 0, 3, 60}});
}

TEST_P(Wide, PlansWithFp8TokensAndBlocksOf32) {
  GemmSpec spec = gemm_of({150, 800}, {331, 800}, per_block(1, 32), exponents(1));
  spec.b_scale.strides = {28, 1};
  check_plans(spec);
  check_plans(gemm_of({43, 800}, {331, 800}, per_block(1, 32, "gemm"), per_block(32, 32)));
  check_plans(gemm_of({43, 800}, {331, 800}, per_block(1, 32), per_tensor()), FourBit::Kind());
}

TEST_P(Wide, BlocksOf32OffTheFastPath) {
  GemmSpec spec = gemm_of({70, 90}, {75, 90}, per_block(1, 96), exponents(32));
  spec.b_scale.strides = {4, 1};
  check(spec);
}

TEST_P(Wide, AnEmptyK) { check(wide(bf16, {3, 0}, e4m3, {8, 0}, per_row())); }

// Users store packed weights. If this fails, the layout needs a new version.
TEST_P(Wide, TheLayoutOfNvfp4IsThatOfItsVersion) {
  const HostTensors outputs = FourBit(kNvfp4, {2, 11, 144}).pack(runtime());
  EXPECT_EQ(hash_of({outputs.at("packed").bytes + outputs.at("packed_scale").bytes}),
            "83cd7454eee2edb2a50381d6a7562ff2");
}

KJ_TEST_ON_EACH_TARGET(Wide);

}  // namespace
}  // namespace jit::test
