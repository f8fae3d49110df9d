#include <cmath>

#include "tests/kernels/quantize/fixture.hpp"

namespace jit::test {
namespace {

using enum DType;

struct Case {
  reference::Block block;
  bool gemm_layout = false;
  DType out = bf16;
  Layout layout = Layout::dense;  // Of all three operands.
  std::string q;                  // If set, q's object in the spec.
};

class Dequantize : public OnEachTarget {
 protected:
  // Runs through all 256 codes, out of step with any row.
  static HostTensor codes(DType format, const Extents& shape) {
    HostTensor q{format, shape};
    for (std::int64_t i = 0; i < count_of(shape); ++i) q.bytes.push_back(static_cast<char>(i + i / 256 * 7));
    return q;
  }

  static void check(const Case& test, const HostTensor& q, const HostTensor& scale,
                    const LaunchOptions& options = {}) {
    const auto placed = [&](DType dtype, const Extents& shape) {
      return test.q.empty() ? operand_json(dtype, shape, test.layout).substr(1)
                            : R"("dtype": ")" + std::string(name_of(dtype)) + "\"}";
    };
    const std::string spec = R"({"op": "dequantize", "q": )" +
                             (test.q.empty() ? '{' + placed(q.dtype, q.shape) : test.q) +
                             R"(, "scale": {"block": )" + test.block.json() +
                             (test.gemm_layout ? R"(, "layout": "gemm", )" : ", ") +
                             placed(f32, scale.shape) + R"(, "out": {)" + placed(test.out, q.shape) + '}';
    SCOPED_TRACE(spec);
    expect_same_bits(run(spec, {{"q", q}, {"scale", scale}, {"out", poisoned(test.out, q.shape)}}, options),
                     {{"out", reference::dequantize(q, scale, test.block, test.gemm_layout, test.out)}});
  }

  static void check(const Case& test, const HostTensor& q, const LaunchOptions& options = {}) {
    check(test, q, varied(f32, reference::scale_shape(q.shape, test.block, test.gemm_layout)), options);
  }
};

TEST_P(Dequantize, PlainScalesOfEveryBlock) {
  check({kTensor}, codes(e4m3, {7, 4104}));
  check({kRow, false, f16}, codes(e5m2, {2, 3, 5, 136}));
  check({{1, 128}, false, f32, Layout::pitched}, codes(e4m3, {9, 4360}));
  check({{128, 128}, false, bf16, Layout::column_major}, codes(e4m3, {2, 131, 267}));
  check({{3, 5}, false, f16, Layout::scattered}, codes(e5m2, {2, 1, 10, 33}));
  check({{2, 12}}, codes(e4m3, {5, 64}));
}

TEST_P(Dequantize, ScalesInTheGemmLayout) {
  check({{1, 128}, true}, codes(e4m3, {2, 5, 272}));
  check({{128, 128}, true, f32}, codes(e5m2, {130, 260}));
  check({{1, 32}, true, f16, Layout::shifted}, codes(e4m3, {6, 77}));
}

TEST_P(Dequantize, RankOne) {
  check({kRow}, codes(e4m3, {1001}));
  check({{1, 128}, true, f32}, codes(e4m3, {1000}));
}

TEST_P(Dequantize, EveryCodeAtExtremeScales) {
  const HostTensor scale =
      tensor_of(f32, {10}, {1, -0.3, 0, 1e-7, 146.25, 1 + 0x1p-8, 1e-41, 3e38, INFINITY, NAN});
  for (const DType out : {bf16, f16, f32}) check({kRow, false, out}, codes(e4m3, {10, 256}), scale);
  check({kRow, false, f16}, codes(e5m2, {10, 256}), scale);
}

TEST_P(Dequantize, NamedDimensionsAndMaxSms) {
  const Case test{
      .block = {1, 128}, .gemm_layout = true, .q = R"({"dtype": "e4m3", "shape": ["B", "M", "N"]})"};
  for (const Extents& shape : {Extents{1, 1, 1}, {3, 1, 130}, {2, 0, 8}, {2, 5, 0}, {1, 600, 129}}) {
    check(test, codes(e4m3, shape));
    check(test, codes(e4m3, shape), {.max_sms = 1});
  }
}

KJ_TEST_ON_EACH_TARGET(Dequantize);

}  // namespace
}  // namespace jit::test
