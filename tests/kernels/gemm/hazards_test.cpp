#include "tests/kernels/gemm/fixture.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/vast.hpp"

namespace jit::test {
namespace {

using enum DType;

class GemmHazards : public GemmFixture {
 protected:
  // The GPU gets tensors of over 2^31 elements. The cpu gets small ones, with rows that far apart.
  static void check_far_corner(GemmSpec spec, const Extents& a, const Extents& b) {
    constexpr std::int64_t kFar = std::int64_t{1} << 31;
    const HostTensors corners = make_inputs(spec, {.counts = {128}});
    if (on_gpu()) {
      spec.a.shape.assign(a.begin(), a.end());
      spec.b.shape.assign(b.begin(), b.end());
    } else {
      spec.a.strides = spec.out.strides = spec.b.strides = {kFar / 120, 1};
      if (spec.group_sizes) spec.b.strides.insert(spec.b.strides.begin(), 0);
    }
    SCOPED_TRACE(Spec(spec).canonical());
    expect_exact(spec, corners, run_in_far_corners(runtime().get_kernel(spec), corners).at("out"));
  }
};

TEST_P(GemmHazards, K1TheFarCornerOfVastTensorsEqualsThatCornerAlone) {
  const Extents vast = {524416, 4096};
  GemmSpec rowwise = gemm_of({128, 4096}, {128, 4096});
  rowwise.fast_accum = true;
  check_far_corner(rowwise, vast, {4096, 4096});
  check_far_corner(gemm_of({128, 4096}, {128, 4096}, per_block(1), per_block(128), f32), {4096, 4096}, vast);
  check_far_corner(gemm_of({128, 4096}, {1, 128, 4096}), {128, 4096}, {520, 1024, 4096});
  rowwise.a.align = 8;  // Off the fast path.
  check_far_corner(rowwise, vast, {4096, 4096});
}

TEST_P(GemmHazards, K3NoRowsAndNullPointers) {
  const Kernel kernel = runtime().get_kernel(gemm_of({"M", 256}, {"N", 256}));
  EXPECT_NO_THROW(kernel({{"a", {nullptr, e4m3, {0, 256}}},
                          {"b", {nullptr, e4m3, {0, 256}}},
                          {"a_scale", {nullptr, f32, {0}}},
                          {"b_scale", {nullptr, f32, {0}}},
                          {"out", {nullptr, bf16, {0, 0}}}}));
  check(gemm_of({"M", 256}, {"N", 256}), {{{"M", 0}, {"N", 64}}});
}

TEST_P(GemmHazards, K3EmptyGroupsAndAnEmptySum) {
  const GemmSpec grouped = gemm_of({256, 256}, {3, 64, 256});
  check(grouped, {.counts = {128, 0, 128}});
  check(grouped, {.counts = {0, 0, 0}});
  GemmSpec only_bias = gemm_of({5, 0}, {24, 0}, per_block(1), per_row());
  only_bias.bias = {f32};
  check(only_bias);
}

TEST_P(GemmHazards, K4SlicesTransposesAndOddAddressesEqualThePackedCopy) {
  GemmSpec slices = gemm_of({70, 200}, {40, 200});
  slices.a.strides = {1024, 1};
  slices.b.strides = {208, 1};
  check(slices);  // What lies between the rows reads as NaN.
  slices.a.align = 1;
  slices.out.align = 2;
  check(slices);
  slices.a.strides = {0, 1};
  slices.b.strides = {2, 81};
  check(slices);
}

TEST_P(GemmHazards, K4AViewThatDiffersFromTheSpecIsRefused) {
  const Kernel kernel = runtime().get_kernel(gemm_of({"M", 256}, {"N", 256}));
  alignas(16) static constexpr char kNeverRead[32] = {};
  const auto launch = [&](const Tensor& a) {
    kernel({{"a", a},
            {"b", {kNeverRead, e4m3, {8, 256}}},
            {"a_scale", {kNeverRead, f32, {4}}},
            {"b_scale", {kNeverRead, f32, {8}}},
            {"out", {nullptr, bf16, {4, 8}}}});
  };
  EXPECT_TRUE(refuses([&] { launch({kNeverRead, e4m3, {4, 256}, {512, 1}}); }, "a has strides [512, 1]"));
  EXPECT_TRUE(refuses([&] { launch({kNeverRead, e4m3, {4, 256}, {1, 4}}); }, "a has strides [1, 4]"));
  EXPECT_TRUE(refuses([&] { launch({kNeverRead + 1, e4m3, {4, 256}}); }, "an alignment of 16"));
}

TEST_P(GemmHazards, K5AwkwardN) {
  for (const auto& [m, n] : {std::pair{70, 17}, {3, 576}, {70, 3420}, {3, 13653}})
    check(gemm_of({m, 144}, {n, 144}, per_block(1), per_block(128)));
}

TEST_P(GemmHazards, K5AwkwardK) {
  for (const auto& [m, k] : {std::pair{70, 17}, {70, 576}, {3, 3420}, {3, 13653}})
    check(gemm_of({m, k}, {46, k}, per_block(1), per_block(128)));
}

TEST_P(GemmHazards, K6TheErrorOfAPositiveSumDoesNotGrowWithK) {
  for (const int pitch : {65536, 65540}) {
    GemmSpec spec = gemm_of({9, "K"}, {24, "K"}, per_row(), per_row(), f32);
    spec.a.strides = spec.b.strides = {pitch, 1};
    for (const int k : {128, 4096, 65536}) {
      const HostTensors inputs = make_inputs(spec, {.dims = {{"K", k}}, .data = Data::positive});
      expect_close(spec, inputs, multiply(spec, inputs), kPositiveTolerance);
    }
  }
}

class GemmInvariance : public GemmFixture {
 protected:
  // The same rows come last whatever M is, so they move through the tile too.
  static void check_last_row(GemmSpec spec) {
    spec.batch_invariant = true;
    SCOPED_TRACE(Spec(spec).canonical());
    const HostTensors all = make_inputs(spec, {.dims = {{"M", 1024}}, .data = Data::normal});
    const auto last_rows = [](HostTensor tensor, std::int64_t count) {
      tensor.bytes.erase(0, tensor.bytes.size() / tensor.shape[0] * (tensor.shape[0] - count));
      tensor.shape[0] = count;
      return tensor;
    };
    const HostTensor whole = multiply(spec, all);
    for (const int m : {1, 17, 257}) {
      HostTensors inputs = all;
      for (const char* name : {"a", "a_scale", "out"}) inputs[name] = last_rows(all.at(name), m);
      EXPECT_TRUE(multiply(spec, inputs) == last_rows(whole, m)) << "M = " << m;
    }
  }
};

TEST_P(GemmInvariance, K7FastAccumulation) {
  GemmSpec spec = gemm_of({"M", 2048}, {72, 2048}, per_row(), per_row(), f32);
  spec.fast_accum = true;
  spec.bias = {f32};
  check_last_row(spec);
}

TEST_P(GemmInvariance, K7BlockScales) {
  check_last_row(gemm_of({"M", 2048}, {72, 2048}, per_block(1), per_block(128), f32));
}

TEST_P(GemmInvariance, K7AnOddPitch) {
  check_last_row(gemm_of({"M", 515}, {72, 515}, per_row(), per_row(), f32));
}

KJ_TEST_ON_EACH_TARGET(GemmHazards);
KJ_TEST_ON_EACH_TARGET(GemmInvariance);

}  // namespace
}  // namespace jit::test
