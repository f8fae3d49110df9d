#include <cmath>

#include "compiler/spec/hash.hpp"
#include "tests/kernels/gemm/four_bit_case.hpp"
#include "tests/kernels/gemm/plans_fixture.hpp"
#include "tests/kernels/moe/case.hpp"

namespace jit::test {
namespace {

using enum DType;

const FourBit::Kind kMxfp4, kInt4 = {"int4", 128, bf16}, kInt4WithZeros = {"int4", 32, f16, true};

// A product is stated with FP8 weights of one scale, and 4-bit ones then take their place.
class Packed : public GemmPlansFixture {
 protected:
  static GemmSpec product(std::vector<Size> a, std::vector<Size> b, ScaleSpec a_scale = per_row()) {
    return gemm_of(std::move(a), std::move(b), std::move(a_scale), per_tensor(), f32);
  }

  static GemmSpec packed(GemmSpec spec, const FourBit& weights) {
    spec.b = {};
    spec.b_scale = {};
    spec.b_packing = weights.packing();
    return spec;
  }

  static HostTensor result(const GemmSpec& spec, const FourBit& weights, const HostTensors& inputs,
                           Runtime& from = runtime()) {
    return multiply(packed(spec, weights), weights.packed_in(inputs, "b", runtime()), from);
  }

  static void check_with(const GemmSpec& spec, const FourBit& weights, const HostTensors& inputs,
                         Runtime& from = runtime()) {
    SCOPED_TRACE(Spec(packed(spec, weights)).canonical());
    expect_exact(spec, weights.widened_in(inputs, "b"), result(spec, weights, inputs, from));
  }

  static void check_kind(const GemmSpec& spec, const FourBit::Kind& kind, const GemmInputs& wanted = {}) {
    check_with(spec, {kind, spec.b.shape}, make_inputs(spec, wanted));
  }

  // Token i is 1 at element i and 0 elsewhere, so the result is the weights, each by itself.
  static void check_each_weight(const FourBit& weights, bool fast_accum = false) {
    const std::int64_t k = weights.shape.back();
    GemmSpec spec = gemm_of({k, k}, {weights.shape[0], k}, per_tensor(), per_tensor(), f32);
    spec.fast_accum = fast_accum;
    HostTensors inputs = make_inputs(spec);
    std::vector<double> identity(k * k);
    for (std::int64_t i = 0; i < k; ++i) identity[i * k + i] = 1;
    inputs["a"] = tensor_of(e4m3, {k, k}, identity);
    inputs["a_scale"] = tensor_of(f32, {1}, {1});
    check_with(spec, weights, inputs);
  }

  static void check_plans(const GemmSpec& spec, const FourBit::Kind& kind, const GemmInputs& wanted = {}) {
    const FourBit weights(kind, spec.b.shape);
    const Features features = {WITH(tile.split > 2),       WITH(tile.split == 2 && tile.cluster_n > 1),
                               WITH(tile.cluster_n == 4),  WITH(tile.mma_tiles > 1),
                               WITH(tile.right > 96),      WITH(tile.resident > 1 && tile.warpgroups > 1),
                               WITH(tile.right == 8),      WITH(tile.panels == 0),
                               WITH(tile.warpgroups == 3), WITH(tile.warpgroups == 3 && tile.split > 1)};
    for (const std::string& plan : plans_with(packed(spec, weights), features)) {
      SCOPED_TRACE(plan);
      Runtime tuned = runtime_with(packed(spec, weights), plan);
      check_with(spec, weights, make_inputs(spec, wanted), tuned);
    }
  }
};

TEST_P(Packed, AnyNumberOfTokensByAnyN) {
  for (const FourBit::Kind& kind : {kMxfp4, kInt4}) {
    const GemmSpec spec = product({"M", 384}, {77, 384});
    for (const int m : {0, 1, 19, 150}) check_kind(spec, kind, {{{"M", m}}});
    check_kind(product({3, 128}, {1, 128}), kind);
  }
}

TEST_P(Packed, EachScaleOfTheTokensWithAKThatEndsWithinAStep) {
  for (const ScaleSpec& scale : {per_tensor(), per_block(1), per_block(1, 64, "gemm"), per_block(8, 256)}) {
    check_kind(product({21, 2880}, {24, 2880}, scale), kMxfp4);
    check_kind(product({21, 160}, {24, 160}, scale), kInt4WithZeros);
  }
}

TEST_P(Packed, EachGroupOfInt4) {
  for (const FourBit::Kind& kind : {FourBit::Kind{"int4", 64, f32},
                                    {"int4", 96, bf16, true},
                                    {"int4", 128, f16, true},
                                    {"int4", 192, f32, true},
                                    {"int4", 1152, bf16}}) {
    check_kind(product({5, 1152}, {20, 1152}, per_block(1, 64)), kind);
  }
}

TEST_P(Packed, TokensInE5m2AddedToTheOutput) {
  GemmSpec spec = product({2, 9, 256}, {2, 30, 256});
  spec.a.dtype = e5m2;
  spec.accumulate = spec.fast_accum = spec.constant_weights = true;
  check_kind(spec, kMxfp4);
}

TEST_P(Packed, EachCodeUnderEachZero) {
  FourBit weights(kInt4WithZeros, {17, 32});
  for (size_t i = 0; i < weights.codes.size(); ++i) weights.codes[i] = static_cast<double>(i * 7 % 16);
  for (int row = 0; row < 17; ++row) weights.zeros[row] = row, weights.scales[row] = 0.3;
  check_each_weight(weights);
}

// Rows of one scale reach from the least to the largest whose products float32 holds.
TEST_P(Packed, EachCodeUnderEachExponent) {
  FourBit weights(kMxfp4, {253, 32});
  for (size_t i = 0; i < weights.codes.size(); ++i) weights.codes[i] = static_cast<double>(i * 7 % 16);
  for (int row = 0; row < 253; ++row) weights.scales[row] = row;
  check_each_weight(weights);
}

TEST_P(Packed, TheLargestExponentsWithSmallTokens) {
  const GemmSpec spec = gemm_of({3, 128}, {8, 128}, per_tensor(), per_tensor(), f32);
  FourBit weights(kMxfp4, spec.b.shape);
  HostTensors inputs = make_inputs(spec);
  const HostTensor wanted = result(spec, weights, inputs);
  for (double& scale : weights.scales) scale += 125;
  inputs["a_scale"] = tensor_of(f32, {1}, {values_of(inputs.at("a_scale"))[0] * 0x1p-123});
  std::vector<double> got = values_of(result(spec, weights, inputs));
  for (double& value : got) value /= 4;
  EXPECT_EQ(got, values_of(wanted));
}

// Up to 11 binades fold into the codes. The first 64 rows, which the GPU decides for together, stay within.
TEST_P(Packed, ScalesFarApartInOneRow) {
  FourBit weights(kMxfp4, {200, 256});
  for (int row = 0; row < 200; ++row) {
    const int apart = row < 64 ? row % 12 : row - 64 + row / 190 * 90;
    for (int group = 0; group < 8; ++group)
      weights.scales[row * 8 + group] =
          (group + row) % 3 == 0 ? 10 + apart : 10 + (group == 7 ? apart / 2 : 0);
  }
  check_each_weight(weights);
}

// Each row from 64 on has one group that is up to 99 binades below the others.
TEST_P(Packed, FastAccumRoundsNoWeightWhoseScaleDoesNotFold) {
  FourBit weights(kMxfp4, {200, 384});
  for (int row = 64; row < 200; ++row) weights.scales[row * 12 + row % 12] -= row % 100;
  check_each_weight(weights, true);
}

TEST_P(Packed, EachKindOfPlanWithFastAccum) {
  GemmSpec spec = product({300, 1152}, {520, 1152});
  spec.fast_accum = true;
  check_plans(spec, kMxfp4);
}

TEST_P(Packed, TheScaleOfAGroupOfZerosDoesNotCount) {
  FourBit weights(kMxfp4, {2, 128});
  std::fill_n(weights.codes.begin() + 32, 32, 8);
  std::fill_n(weights.codes.begin() + 128, 128, 0);
  const HostTensors before = weights.pack(runtime());
  for (const double scale : {0, 254}) {
    weights.scales[1] = weights.scales[5] = scale;
    EXPECT_TRUE(weights.pack(runtime()) == before);
  }
  check_each_weight(weights);
}

TEST_P(Packed, ABadScaleOrZeroMakesItsColumnNan) {
  const GemmSpec spec = product({3, 128}, {4, 128});
  FourBit nan_exponent(kMxfp4, {4, 128}), nan_scale(kInt4WithZeros, {4, 128}), large_zero = nan_scale;
  nan_exponent.scales[9] = 255;
  std::fill_n(nan_exponent.codes.begin() + 288, 32, 0);  // Even on a group of zeros.
  nan_scale.scales[9] = NAN;
  large_zero.zeros[9] = 17;
  for (const FourBit& weights : {nan_exponent, nan_scale, large_zero}) {
    const std::vector<double> out = values_of(result(spec, weights, make_inputs(spec)));
    for (size_t i = 0; i < out.size(); ++i) EXPECT_EQ(std::isnan(out[i]), i % 4 == 2) << i;
  }
}

TEST_P(Packed, SumsThatRoundStayWithinTheLimit) {
  const GemmSpec spec = product({16, 2048}, {72, 2048}, per_block(1));
  const HostTensors inputs = make_inputs(spec, {.data = Data::normal});
  for (const FourBit::Kind& kind : {kMxfp4, kInt4, kInt4WithZeros}) {
    FourBit weights(kind, spec.b.shape);
    for (size_t i = 0; i < weights.scales.size(); ++i) weights.scales[i] += static_cast<double>(i * 5 % 9);
    expect_close(spec, weights.widened_in(inputs, "b"), result(spec, weights, inputs), 1e-3);
  }
}

TEST_P(Packed, PlansWithABias) {
  GemmSpec spec = product({43, 800}, {331, 800});
  spec.out.dtype = bf16;
  spec.bias = {bf16};
  check_plans(spec, kMxfp4);
}

// Up begins within a unit of eight rows.
TEST_P(Packed, PlansOfAGatedEpilogueOverStackedGroups) {
  GemmSpec spec = product({150, 384}, {4, 2 * 99, 384}, per_block(1));
  spec.epilogue = reference::kGatedEpilogue;
  spec.inputs = {{"by_column", {f32, {99}}}, {"r", {bf16, {150, 99}}}, {"by_row", {f16, {150, 1}}}};
  for (const FourBit::Kind& kind : {kMxfp4, kInt4}) check_plans(spec, kind, {.counts = {70, 0, 3, 60}});
}

TEST_P(Packed, PlansOverMaskedGroups) {
  GemmSpec spec = product({3, 140, 416}, {3, 200, 416}, per_block(1, 64, "gemm"));
  spec.out.dtype = f16;
  spec.row_counts = {i32};
  check_plans(spec, kInt4WithZeros, {.counts = {130, 0, 17}});
}

// Narrow tiles cast their own result. Wide ones transpose it first, or leave the cast to a second launch.
TEST_P(Packed, Fp8OutputIsTheQuantizedResult) {
  const Features features = {WITH(tile.right == 8 && tile.n() == 64),
                             WITH(tile.right == 24 && tile.n() == 128),
                             WITH(tile.right == 16 && tile.n() == 128 && tile.split > 1),
                             WITH(tile.right == 48 && !tile.transposes),
                             WITH(tile.transposes && tile.right == 40 && tile.n() == 64),
                             WITH(tile.transposes && tile.right > 128 && tile.n() == 128),
                             WITH(tile.transposes && tile.right == 72 && tile.n() == 256)};
  for (const auto& [gated, preset] :
       {std::pair{true, "vllm_group"}, {false, "te_1x128"}, {true, "te_delayed"}}) {
    GemmSpec spec = gemm_of({301, 512}, {gated ? 2 * 300 : 300, 512}, per_row(), per_tensor());
    if (gated) spec.activation = "swiglu";
    spec.fast_accum = true;
    const FourBit weights(kMxfp4, spec.b.shape);
    HostTensors inputs = make_inputs(spec), terms;
    if (preset == std::string_view("te_delayed")) terms["multiplier"] = tensor_of(f32, {1}, {0x1p-12});
    HostTensors plain = terms;
    plain["x"] = result(spec, weights, inputs);
    const HostTensors wanted = tools::run_spec(runtime(), QuantizeSpec{{bf16, {301, 300}}, {preset}}, plain);

    spec.out = {};
    spec.recipe = {preset};
    inputs.erase("out");
    inputs.merge(terms);
    for (const std::string& plan : plans_with(packed(spec, weights), features)) {
      SCOPED_TRACE(preset + plan);
      Runtime tuned = runtime_with(packed(spec, weights), plan);
      const HostTensors got =
          tools::run_spec(tuned, packed(spec, weights), weights.packed_in(inputs, "b", runtime()));
      for (const auto& [name, tensor] : wanted)
        EXPECT_TRUE(got.at(name == "q" ? "out" : name == "scale" ? "out_scale" : name) == tensor) << name;
    }
  }
}

TEST_P(Packed, ALayerOfExperts) {
  for (const auto& [inner, preset] : {std::pair{96, "vllm_group"}, {1056, "vllm_group"}, {1056, "static"}}) {
    MoeCase layer({5, 160, inner, 2}, preset);
    layer.spec.w1_scale = layer.spec.w2_scale = per_tensor();
    layer.spec.w1_bias = layer.spec.w2_bias = {bf16};
    FourBit w1(kMxfp4, layer.spec.w1.shape), w2(kInt4WithZeros, layer.spec.w2.shape);
    for (double& scale : w1.scales) scale -= 4;
    for (double& scale : w2.scales) scale /= 64;
    MoeSpec spec = layer.spec;
    spec.w1 = spec.w2 = {};
    spec.w1_scale = spec.w2_scale = {};
    spec.w1_packing = w1.packing();
    spec.w2_packing = w2.packing();
    for (const int tokens : {1, 300}) {
      std::vector<double> ids(2 * size_t(tokens));
      for (size_t i = 0; i < ids.size(); ++i) ids[i] = static_cast<double>((i * 3 + i / 7) % 5);
      const HostTensors inputs = layer.inputs(ids);
      const HostTensors got = tools::run_spec(
          runtime(), spec, w2.packed_in(w1.packed_in(inputs, "w1", runtime()), "w2", runtime()));
      reference::expect_moe(layer.spec, layer.recipe, w2.widened_in(w1.widened_in(inputs, "w1"), "w2"),
                            got.at("out"));
    }
  }
}

// Users store packed weights. If this fails, the layout needs a new version.
TEST_P(Packed, TheLayoutIsThatOfItsVersion) {
  std::string bytes;
  for (const FourBit::Kind& kind : {kMxfp4, kInt4, kInt4WithZeros, {"int4", 128, f32, true}}) {
    const HostTensors outputs = FourBit(kind, {2, 11, kind.group * 5}).pack(runtime());
    bytes += outputs.at("packed").bytes + outputs.at("packed_scale").bytes;
  }
  EXPECT_EQ(kPackingVersion, 1);
  EXPECT_EQ(hash_of({bytes}), "682b49ba2c661d4abecb766a408f9b8e");
}

KJ_TEST_ON_EACH_TARGET(Packed);

}  // namespace
}  // namespace jit::test
