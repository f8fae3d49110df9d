#include "tests/kernels/gemm/fixture.hpp"
#include "tools/kernjit/run/placed.hpp"

namespace jit::test {
namespace {

using enum DType;

// Few rows put the weights on the tensor cores' left, and many the tokens. Both are ragged, as are kN and kK.
constexpr std::int64_t kFew = 13, kMany = 203, kN = 264, kK = 400;

class GemmKernel : public GemmFixture {
 protected:
  static void check_scales(const ScaleSpec& a, const ScaleSpec& b) {
    for (const std::int64_t m : {kFew, kMany}) check(gemm_of({m, kK}, {kN, kK}, a, b));
  }
};

TEST_P(GemmKernel, ScalesPerTensorAndPerRow) {
  check_scales(per_tensor(), per_tensor());
  check_scales(per_row(), per_row());
  check(gemm_of({kMany, kK}, {kN, kK}, per_row(), per_tensor()));
  check(gemm_of({kFew, kK}, {kN, kK}, per_tensor(), per_row()));
}

TEST_P(GemmKernel, BlockScalesInThePlainLayout) {
  check_scales(per_block(1), per_block(128));
  check_scales(per_block(1), per_block(1));
  check_scales(per_block(128), per_block(1));
}

TEST_P(GemmKernel, BlockScalesInTheGemmLayout) {
  check_scales(per_block(1, 128, "gemm"), per_block(128, 128, "gemm"));
  check(gemm_of({kFew, kK}, {kN, kK}, per_block(1, 128, "gemm"), per_block(1, 128, "gemm")));
  check(gemm_of({kMany, kK}, {kN, kK}, per_block(128, 128, "gemm"), per_block(1, 128, "gemm")));
}

TEST_P(GemmKernel, MixedScaleModes) {
  check_scales(per_row(), per_block(128));
  check_scales(per_block(1, 256), per_row());
  check_scales(per_block(64), per_block(64, 256));
}

TEST_P(GemmKernel, BlocksOf64AlongK) {
  check_scales(per_block(1, 64), per_block(64, 64));
  check_scales(per_block(1, 192), per_block(128));
}

TEST_P(GemmKernel, BroadcastAndStridedScalesAreReadInPlace) {
  check(gemm_of({3, kFew, kK}, {3, kN, kK}, {"row", {}, {1, 0}}, {"row", {}, {0, 3}}));
  GemmSpec spec = gemm_of({kMany, kK}, {kN, kK}, per_block(1), per_block(1));
  spec.a_scale.strides = {1, kMany + 2};
  spec.b_scale.strides = {0, 3};
  check(spec);
}

TEST_P(GemmKernel, SwigluTakesGateAndUpFromTheHalvesOfB) {
  const auto check_gated = [](GemmSpec spec, const GemmInputs& inputs = {}) {
    spec.activation = "swiglu";
    check(spec, inputs);
  };
  // With 132 columns TMA cannot pair them.
  for (const auto& [m, n] : {std::pair{kFew, kN}, {kMany, kN}, {kFew, kN + 8}, {kMany, kN + 8}}) {
    GemmSpec spec = gemm_of({2, m, kK}, {2, n, kK}, per_block(1), per_block(m == kFew ? 1 : 128), f32);
    spec.bias = {bf16};
    spec.accumulate = n == kN;
    check_gated(spec);
  }
  check_gated(gemm_of({300, kK}, {4, 512, kK}, per_block(1), per_block(128)), {.counts = {150, 0, 17, 99}});
  GemmSpec named = gemm_of({kMany, kK}, {"N", kK});
  named.dims["N"].multiple_of = 16;
  check_gated(named, {.dims = {{"N", 208}}});
}

TEST_P(GemmKernel, FormatsMix) {
  for (const auto& [m, a, b] : {std::tuple{kFew, e5m2, e4m3}, {kMany, e4m3, e5m2}, {kMany, e5m2, e5m2}}) {
    GemmSpec spec = gemm_of({m, kK}, {kN, kK});
    spec.a.dtype = a;
    spec.b.dtype = b;
    check(spec);
  }
}

TEST_P(GemmKernel, OutputsOfEachTypeAndLayout) {
  for (const auto& [m, out] : {std::pair<std::int64_t, TensorSpec>{kMany, {f16, {}, {kN + 8, 1}}},
                               {kMany, {f32}},
                               {kMany, {bf16, {}, {1, 208}}},
                               {kMany, {f16, {}, {kN + 1, 1}, 2}},
                               {kFew, {f32, {}, {1, kFew}}},
                               {kFew, {f16, {}, {3 * kN, 3}}}}) {
    GemmSpec spec = gemm_of({m, kK}, {kN, kK});
    spec.out = out;
    check(spec);
  }
}

TEST_P(GemmKernel, BiasIsSharedOrPerBatch) {
  for (const auto& [m, bias] : {std::pair<std::int64_t, TensorSpec>{kFew, {f16}},
                                {kMany, {bf16}},
                                {kFew, {bf16, {kN}}},
                                {kMany, {f32, {kN}, {2}}}}) {
    GemmSpec spec = gemm_of({2, m, kK}, {2, kN, kK}, bias.shape.empty() ? per_row() : per_block(1));
    spec.bias = bias;
    check(spec);
  }
}

TEST_P(GemmKernel, AccumulatesWithOneRounding) {
  for (const auto& [m, out] : {std::pair{kFew, bf16}, {kMany, f16}, {kMany, f32}}) {
    GemmSpec spec = gemm_of({m, 1040}, {kN, 1040}, per_row(), per_row(), out);
    spec.accumulate = true;
    spec.bias = {f32};
    spec.fast_accum = out == f16;
    check(spec);
  }
}

TEST_P(GemmKernel, RandomDataIsWithinTheStatedError) {
  for (const GemmSpec& spec : {gemm_of({kFew, 4096}, {kN, 4096}, per_row(), per_row(), f32),
                               gemm_of({kMany, kK}, {kN, kK}, per_block(1), per_block(128), f32)}) {
    const HostTensors inputs = make_inputs(spec, {.data = Data::normal});
    expect_close(spec, inputs, multiply(spec, inputs), kRandomSignsTolerance);
  }
}

TEST_P(GemmKernel, BatchesTakeAnyBatchStride) {
  for (const std::int64_t m : {kFew, kMany}) {
    GemmSpec token_major = gemm_of({5, m, 144}, {5, 72, 144}, per_tensor(), per_tensor());
    token_major.fast_accum = true;
    token_major.a.strides = {144, 5 * 144, 1};
    token_major.out.strides = {72, 5 * 72, 1};
    check(token_major);

    GemmSpec shared = gemm_of({3, m, kK}, {3, kN, kK}, per_block(1, 128, "gemm"), per_block(128));
    (m == kFew ? shared.a : shared.b).strides = {0, kK, 1};
    check(shared);
  }
}

// More groups than a warp has lanes, with empty ones at both ends and across the 32nd.
std::vector<double> uneven_counts(size_t groups, int largest) {
  std::vector<double> counts(groups);
  for (size_t i = 1; i + 1 < groups; ++i)
    counts[i] = i % 5 == 2 || i == 31 ? 0 : static_cast<double>(i * 37 % (largest + 1));
  return counts;
}

TEST_P(GemmKernel, StackedGroupsOfAnySize) {
  GemmSpec spec = gemm_of({900, 144}, {70, 72, 144});
  spec.bias = {bf16};
  spec.fast_accum = true;
  check(spec, {.counts = uneven_counts(70, 20)});   // Rows are left over.
  check(spec, {.counts = uneven_counts(70, 150)});  // The groups run past M.
  std::vector<double> only_last(70);
  only_last.back() = 899;
  check(spec, {.counts = only_last});
}

// More than the 256 that one round of the search for a tile's group looks at.
TEST_P(GemmKernel, HundredsOfGroups) {
  constexpr int kGroups = 601;
  std::vector<double> lone_rows(kGroups);  // A tile for each row is the most that there can be.
  for (const int group : {31, 32, 255, 256, 257, 580, kGroups - 1}) lone_rows[group] = 1;
  GemmSpec stacked = gemm_of({"M", 144}, {kGroups, 72, 144});
  check(stacked, {{{"M", 7}}, lone_rows});
  for (const int rows : {700, 4000}) check(stacked, {{{"M", rows}}, uneven_counts(kGroups, 8)});

  GemmSpec masked = gemm_of({kGroups, 3, 144}, {kGroups, 72, 144});
  masked.row_counts = {i32};
  check(masked, {.counts = lone_rows});
}

TEST_P(GemmKernel, StackedGroupsWithBlockScales) {
  check(gemm_of({400, kK}, {4, kN, kK}, per_block(1), per_block(128)), {.counts = {131, 0, 7, 250}});
  check(gemm_of({30, kK}, {4, kN, kK}, per_block(1, 128, "gemm"), per_block(128, 128, "gemm")),
        {.counts = {3, 17, 0, 9}});
  check(gemm_of({400, kK}, {4, kN, kK}, per_block(128), per_block(1, 128, "gemm")),
        {.counts = {131, 1, 7, 250}});
}

TEST_P(GemmKernel, MaskedGroupsLeaveTheOtherRowsAlone) {
  GemmSpec many = gemm_of({70, kFew, 144}, {70, 72, 144}, per_block(1), per_block(128));
  many.row_counts = {i32};
  check(many, {.counts = uneven_counts(70, kFew)});

  GemmSpec tall =
      gemm_of({4, kMany, kK}, {4, kN, kK}, per_block(1, 128, "gemm"), per_block(128, 128, "gemm"));
  tall.row_counts = {i64};
  check(tall, {.counts = {kMany, 0, 129, 16}});
  tall.accumulate = true;
  check(tall, {.counts = {1, 200, 0, 64}});
}

TEST_P(GemmKernel, CountsOutOfRangeAreClamped) {
  for (const auto& [dtype, huge] : {std::pair{i32, 0x1p31 - 1}, {i64, 0x1p62}}) {
    GemmSpec stacked = gemm_of({100, 144}, {5, 72, 144});
    stacked.group_sizes = {dtype};
    GemmSpec masked = gemm_of({5, 100, 144}, {5, 72, 144});
    masked.row_counts = {dtype};
    for (const GemmSpec& spec : {stacked, masked}) {
      check(spec, {.counts = {-1, 30, -huge, 9, 101}});
      check(spec, {.counts = {3, huge, huge, huge, huge}});
      if (dtype == i64)
        check(spec, {.counts = {5 - 0x1p32, 2, 0x1p32 + 5, 0, 1}});  // The low halves mislead.
    }
  }
}

TEST_P(GemmKernel, NamedExtentsAreLaunchArguments) {
  for (const bool fast : {true, false}) {
    GemmSpec spec = fast ? gemm_of({"B", kMany, "K"}, {"B", "N", "K"})
                         : gemm_of({"B", kFew, "K"}, {"B", "N", "K"}, per_block(1), per_block(128));
    spec.fast_accum = fast;
    spec.bias = {f32};
    spec.a.strides = {"a_batch", "pitch", 1};
    spec.b.strides = {"b_batch", "pitch", 1};
    for (const char* name : {"a_batch", "b_batch", "pitch"}) spec.dims[name].multiple_of = 16;
    for (const auto& [batches, n, k] :
         {std::array{1, 1, 1}, {3, 131, 300}, {2, 40, 0}, {2, 0, 16}, {0, 8, 16}})
      check(spec, {{{"B", batches}, {"N", n}, {"K", k}}});
  }
}

TEST_P(GemmKernel, AWeightGradientHasANamedK) {
  GemmSpec spec = gemm_of({kMany, "K"}, {kN, "K"}, per_block(1, 128, "gemm"), per_block(1, 128, "gemm"), f32);
  spec.a.dtype = e5m2;
  spec.accumulate = true;
  spec.dims["K"].multiple_of = 16;
  for (const int k : {0, 16, 128, 3344}) check(spec, {{{"K", k}}});
}

TEST_P(GemmKernel, ANamedNumberOfGroups) {
  GemmSpec spec = gemm_of({"M", 144}, {"G", "N", 144});
  spec.dims["N"].multiple_of = 8;
  check(spec, {{{"M", 300}, {"G", 33}, {"N", 72}}, uneven_counts(33, 20)});
  check(spec, {{{"M", 257}, {"G", 1}, {"N", 8}}, {257}});
  check(spec, {{{"M", 257}, {"G", 0}, {"N", 8}}});
}

// On Hopper, TMA can read none of these.
TEST_P(GemmKernel, PitchesOfOneFourAndEightBytes) {
  for (const auto& [m, k] : {std::pair{13, 401}, {30, 404}, {50, 408}, {203, 401}, {203, 404}}) {
    GemmSpec spec =
        k == 404 ? gemm_of({m, k}, {kN, k}, per_block(1), per_block(128)) : gemm_of({m, k}, {kN, k});
    spec.bias = {bf16};
    spec.b.dtype = k == 401 ? e5m2 : e4m3;
    check(spec);
  }
}

TEST_P(GemmKernel, OperandsWhoseKIsNotContiguous) {
  for (const std::int64_t m : {kFew, kMany}) {
    GemmSpec n_major = gemm_of({2, m, kK}, {2, kN, kK}, per_tensor(), per_row());
    n_major.b.strides = {kN * kK, 1, kN};
    check(n_major);

    GemmSpec m_major = gemm_of({m, kK}, {kN, kK}, per_block(1), per_block(1), f32);
    m_major.a.strides = {1, m};
    m_major.accumulate = true;
    check(m_major);
  }
}

TEST_P(GemmKernel, GroupsWithAnOddPitch) {
  check(gemm_of({500, 131}, {40, 72, 131}), {.counts = uneven_counts(40, 25)});
  check(gemm_of({400, 131}, {3, kN, 131}, per_block(128), per_block(128)), {.counts = {150, -4, 999}});
  GemmSpec masked = gemm_of({3, kMany, 131}, {3, 72, 131}, per_block(1), per_block(128));
  masked.row_counts = {i64};
  check(masked, {.counts = {130, 0, 999}});
}

// Nothing waits between the two launches, and the quantizer is held to one SM. A GEMM that read its
// activations or their scales as early as its weights would meet the poison.
TEST_P(GemmKernel, TakesTheOutputOfARunningQuantizeWithConstantWeights) {
  for (const auto& [m, recipe, a_scale, b_scale] :
       {std::tuple{kFew, "fbgemm_row", per_row(), per_row()},
        {kMany, "deepgemm_1x128", per_block(1), per_block(128)},
        {kFew, "te_1x128", per_block(1, 128, "gemm"), per_block(128, 128, "gemm")}}) {
    GemmSpec spec = gemm_of({m, 4096}, {136, 4096}, a_scale, b_scale, f32);
    spec.constant_weights = true;
    const Kernel gemm = runtime().get_kernel(spec);
    const Kernel quantize =
        runtime().get_kernel(QuantizeSpec{.x = {bf16, {m, 4000}}, .recipe = {recipe}, .pad_to = 128});
    HostTensors inputs = make_inputs(spec, {.data = Data::normal});
    for (const char* name : {"a", "a_scale"}) inputs[name] = poisoned(inputs[name].dtype, inputs[name].shape);

    const tools::PlacedTensor x(quantize.operands()[0], random_tensor(bf16, {m, 4000}, 1).bytes, on_gpu());
    std::map<std::string, tools::PlacedTensor> placed;
    std::vector<Argument> arguments;
    for (const OperandInfo& info : gemm.operands())
      arguments.push_back(
          placed.try_emplace(info.name, info, inputs[info.name].bytes, on_gpu()).first->second.argument());
    quantize({x.argument(),
              {"q", placed.at("a").argument().tensor},
              {"scale", placed.at("a_scale").argument().tensor}},
             nullptr, {.max_sms = 1});
    gemm.launch(arguments);

    for (const char* name : {"a", "a_scale"}) inputs[name] = placed.at(name).collect();
    expect_close(spec, inputs, placed.at("out").collect(), kRandomSignsTolerance);
  }
}

KJ_TEST_ON_EACH_TARGET(GemmKernel);

}  // namespace
}  // namespace jit::test
