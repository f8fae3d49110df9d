#include <bit>
#include <cfloat>
#include <cmath>
#include <random>

#include "compiler/plan/planner.hpp"
#include "tests/kernels/quantize/fixture.hpp"
#include "tests/support/program.hpp"

namespace jit::test {
namespace {

using enum DType;
using reference::Recipe;

class Quantize : public QuantizeFixture {
 protected:
  // One recipe in every orientation: each takes another path through the planner.
  static void check_every_layout(const Recipe& recipe) {
    for (const bool transpose : {false, true}) {
      check({{recipe, transpose}}, varied(bf16, {168, 272}));
      check({{recipe, transpose, 8, 8}, Layout::column_major, Layout::pitched},
            varied(transpose ? f16 : f32, {2, 136, 139}));
      check({{recipe, transpose}, Layout::scattered, transpose ? Layout::shifted : Layout::scattered},
            varied(transpose ? f32 : f16, {131, 267}));
    }
  }

  // Every bit pattern of a 16-bit type. Neighbours share a block, so the scales run through the whole range,
  // and then strangers do. For f32 they are the high halves.
  static HostTensor every_pattern(DType dtype) {
    HostTensor x{dtype, {512, 256}};
    for (std::uint32_t i = 0; i < 2 << 16; ++i) {
      const std::uint32_t high = i < 1 << 16 ? i : i * 40503;
      const std::uint32_t bits = dtype == f32 ? high << 16 | (i % 2 * i * 25173 & 0xffff) : high;
      x.bytes.append(reinterpret_cast<const char*>(&bits), size_of(dtype));
    }
    return x;
  }

  // Each row has an amax of its own, and the floats closest to each tie between two codes at its scale.
  static HostTensor near_ties(DType format) {
    const float top = format == e4m3 ? 448 : 57344;
    HostTensor codes{format, {128}};
    for (int code = 0; code < 128; ++code) codes.bytes.push_back(static_cast<char>(code));
    const std::vector<double> steps = values_of(codes);

    std::mt19937 random(1);
    std::vector<double> values;
    for (int row = 0; row < 400; ++row) {
      // A significand of all ones is the hard case for division by a reciprocal.
      const std::uint32_t significand = row % 4 == 0    ? 0x7fffff - row / 4 % 3
                                        : row % 25 == 1 ? 0
                                                        : random() >> 9;
      const float amax =
          std::ldexp(std::bit_cast<float>(0x3f800000 | significand), row * 7 % 230 - 120) * top;
      values.push_back(amax);
      for (int code = 0; steps[code] < top; ++code) {
        const auto tie = static_cast<float>((steps[code] + steps[code + 1]) / 2 * (amax / top));
        for (const int ulps : {-2, -1, 0, 1, 2}) {
          const auto value = std::bit_cast<float>(std::max(std::bit_cast<int>(tie) + ulps, 0));
          values.push_back(row % 2 == 0 ? value : -value);
        }
      }
      values.resize((row + 1) * 640);
    }
    return tensor_of(f32, {400, 640}, values);
  }
};

// Worked by hand, so that the reference does not rest on itself alone.
TEST_P(Quantize, GivesTheCodesOfAWorkedExample) {
  const HostTensor x = tensor_of(f32, {2, 5}, {7, -3.5, 0.265625, 0.296875, -0.0, 0, 0, 0, 0, NAN});
  const HostTensors expected = {{"q", {e4m3, {2, 6}, {"\x7e\xf6\x58\x5a\x80\0\0\0\0\0\x7f\0", 12}}},
                                {"scale", tensor_of(f32, {2}, {1.0 / 64, 1})}};
  const QuantizeCase test{{.pad_to = 6}};
  expect_same_bits(reference::quantize(test.op, {{"x", x}}), expected);
  check(test, x);
}

TEST_P(Quantize, Presets) {
  std::vector<double> values = values_of(varied(f32, {130, 392}));
  for (int i = 128 * 392; i < 130 * 392; ++i) values[i] *= 1e-15;  // Below every floor.
  for (const Recipe& recipe : reference::presets()) check({{recipe}}, tensor_of(bf16, {130, 392}, values));
}

TEST_P(Quantize, Blocks1x128) { check_every_layout(preset("te_1x128")); }
TEST_P(Quantize, Blocks128x128) { check_every_layout(preset("te_128x128")); }
TEST_P(Quantize, Blocks1x32) { check_every_layout({{1, 32}, "divisor", 1e-10F}); }
TEST_P(Quantize, Blocks2x16) { check_every_layout({{2, 16}, "reciprocal", 1e-4F, false, true}); }
TEST_P(Quantize, Blocks64x128) { check_every_layout({.block = {64, 128}, .format = e5m2}); }
TEST_P(Quantize, Blocks3x5) { check_every_layout({.block = {3, 5}, .gemm_layout = true}); }
TEST_P(Quantize, Blocks1x256) { check_every_layout({.block = {1, 256}}); }
TEST_P(Quantize, BlocksOfARow) { check_every_layout(preset("fbgemm_row")); }
TEST_P(Quantize, BlocksOfATensor) { check_every_layout(preset("te_current")); }
TEST_P(Quantize, BlocksWithADelayedScale) { check_every_layout(preset("te_delayed")); }
TEST_P(Quantize, BlocksWithAStaticScale) { check_every_layout(preset("static")); }

TEST_P(Quantize, EveryRuleOnEveryBitPattern) {
  int turn = 0;
  for (const DType dtype : {bf16, f16, f32}) {
    const HostTensor x = every_pattern(dtype);
    for (const std::string rule : {"multiplier", "divisor", "reciprocal"}) {
      const float floor = rule == "multiplier" ? 0 : 1e-38F;
      check({{{{1, 32}, rule, floor, false, false, ++turn % 2 == 0 ? e4m3 : e5m2}, dtype != f16}}, x);
      if (dtype == f32 || rule == "multiplier") {
        check({{{{1, 32}, rule, floor, true, false, turn % 2 == 0 ? e5m2 : e4m3}}}, x);
      }
    }
  }
}

TEST_P(Quantize, StaticScalesFromZeroToInfinity) {
  for (const auto& [dtype, format] : {std::pair(f16, e4m3), {f32, e5m2}}) {
    const HostTensor x = every_pattern(dtype);
    for (const double scale : {1.0, 0.04, -3.0, 0.0, 1e-40, 3e38, HUGE_VAL}) {
      check({{{.block = kTensor, .rule = "static", .format = format}}}, {{"x", x}, {"scale", scalar(scale)}});
    }
  }
}

TEST_P(Quantize, TheDivisorRuleRoundsTiesAsIeeeDivisionDoes) {
  for (const DType format : {e4m3, e5m2}) {
    check({{{.rule = "divisor", .amax_floor = 1e-38F, .format = format}}}, near_ties(format));
  }
}

TEST_P(Quantize, ScaleUbCapsAmaxAfterTheFloor) {
  const HostTensor x = every_pattern(bf16);
  for (const char* name : {"fbgemm_row", "vllm_group", "deepgemm_128x128", "te_current"}) {
    const Recipe recipe = preset(name);
    for (const double cap : {1200.0, 1e-13, 3e38}) {
      check({{recipe, recipe.block.rows == 128}}, {{"x", x}, {"scale_ub", scalar(cap)}});
    }
  }
}

TEST_P(Quantize, NonFiniteValuesAndSignedZerosInOneScale) {
  const std::vector<std::vector<double>> tensors = {
      {NAN, NAN, NAN}, {NAN, -2, 1}, {INFINITY, -INFINITY, 500}, {-0.0, 0, -0.0}, {FLT_MAX, -1, 1e-45}};
  for (const auto& values : tensors) {
    check({{preset("te_current")}}, tensor_of(f32, {3}, values));
    check({{preset("mslk_row")}}, tensor_of(f32, {3}, values));
  }
}

TEST_P(Quantize, PaddingIsWritten) {
  check({{preset("fbgemm_row"), false, 128}}, varied(bf16, {5, 5000}));
  check({{preset("mslk_row"), true, 7, 3}}, varied(f16, {34, 17}));
  check({{preset("te_1x128"), true, 384, 272}}, varied(bf16, {9, 40}));  // Whole blocks of padding.
  check({{preset("te_128x128"), false, 384, 256}}, varied(f32, {100, 130}));
  check({{preset("te_current"), false, 1000, 16}}, varied(bf16, {3, 24}));
}

TEST_P(Quantize, RowCountsAreClampedAndHideTheRowsPastThem) {
  const HostTensors inputs = {{"x", varied(bf16, {2, 3, 136, 144})},
                              {"row_counts", tensor_of(i64, {2, 3}, {129, 0, -5, 0x1p32 + 1, 136, 3})}};
  for (const char* name : {"mslk_row", "te_1x128", "te_current", "te_delayed"})
    check({{preset(name), true}}, inputs);
  check({{preset("te_128x128"), true}, Layout::column_major}, inputs);
  check({{{.block = {3, 8}}, true, 1, 16}}, inputs);

  const HostTensor counts = tensor_of(i32, {3}, {-1, 7, 2147483647});
  check({{preset("vllm_group")}}, {{"x", varied(f16, {3, 20, 256})}, {"row_counts", counts}});

  std::vector<double> values = values_of(varied(f32, {20, 64}));
  values[7 * 64] = 1e6;  // Would be the amax.
  for (const double count : {-1, 7, 21}) {
    check({{preset("te_current")}},
          {{"x", tensor_of(f32, {20, 64}, values)}, {"row_counts", tensor_of(i32, {}, {count})}});
  }
}

TEST_P(Quantize, RanksOneAndFour) {
  check({{preset("fbgemm_row"), false, 16}}, varied(bf16, {1001}));
  check({{preset("te_1x128")}}, varied(bf16, {1000}));
  check({{preset("deepgemm_128x128")}, Layout::scattered}, varied(f16, {300}));
  check({{preset("te_1x128"), true}, Layout::pitched, Layout::column_major}, varied(bf16, {3, 2, 9, 136}));
  check({.op = {preset("fbgemm_row")}, .x_keys = R"("shape": [2, 3, 5, 64], "strides": [64, 640, 128, 1])"},
        varied(bf16, {2, 3, 5, 64}));
}

TEST_P(Quantize, NamedRowsOnBothSidesOfAVariantsEnd) {
  for (const std::int64_t rows : {1, 17, 512, 513, 1100}) {
    const HostTensor x = varied(bf16, {rows, 256});
    check({.op = {preset("vllm_group")}, .x_keys = R"("shape": ["M", 256])"}, x);
    check({.op = {preset("fbgemm_row"), true, 1, 16}, .x_keys = R"("shape": ["M", 256])"}, x);
  }
}

TEST_P(Quantize, NamedBatchesColumnsAndStrides) {
  for (const Extents& shape : {Extents{1, 1, 1}, {3, 5, 131}, {1, 130, 48}, {2, 2, 9001}}) {
    const HostTensor x = varied(f16, shape);
    const std::string names = R"("shape": ["B", "M", "N"])";
    check({.op = {preset("mslk_row"), false, 16}, .x_keys = names}, x);
    check({.op = {preset("te_current")}, .x_keys = names}, x);
    check({.op = {preset("te_1x128"), true}, .x_keys = names + R"(, "strides": ["S", "T", 1])"}, x);
  }
  for (const std::int64_t cols : {8, 136, 8200}) {
    check({.op = {preset("fbgemm_row")},
           .x_keys = R"("shape": ["M", "N"], "strides": ["S", 1])",
           .keys = R"("q": {"strides": ["P", 1]},
                      "dims": {"N": {"multiple_of": 8}, "S": {"multiple_of": 64}, "P": {"multiple_of": 48}})"},
          varied(bf16, {3, cols}));
  }
}

TEST_P(Quantize, RowsAndBlocksTooLargeForRegisters) {
  check({{preset("fbgemm_row")}}, varied(bf16, {3, 65536}));
  check({{preset("mslk_row")}}, varied(f32, {2, 100003}));
  check({{{.block = {300, 400}}}}, varied(bf16, {310, 408}));
}

TEST_P(Quantize, SeveralStacksOfTilesAndStripsOfSeveralTiles) {
  for (const char* name : {"te_1x128", "te_128x128", "fbgemm_row", "te_delayed"}) {
    check({{preset(name), true}}, varied(bf16, {2, 1160, 136}));
  }
}

TEST_P(Quantize, ATensorsAmaxIsFoundWhereverItLies) {
  constexpr std::int64_t kRows = 140000;  // Several pieces of work for each partial maximum.
  HostTensor x = varied(bf16, {kRows, 8});
  for (const std::int64_t row : {std::int64_t{0}, kRows / 2 + 1, kRows - 1}) {
    x.bytes.replace((row * 8 + 7) * 2, 2, tensor_of(bf16, {1}, {-1e3 - static_cast<double>(row)}).bytes);
    check({{preset("te_current")}}, x);
    check({{preset("te_delayed"), row == 0}}, x);
  }
}

TEST_P(Quantize, EveryCandidatePlan) {
  const HostTensors inputs = {{"x", varied(bf16, {133, 1160})}};
  for (const QuantizeCase& test : {QuantizeCase{{preset("fbgemm_row")}},
                                   {{preset("vllm_group")}},
                                   {{preset("deepgemm_128x128")}},
                                   {{preset("te_1x128"), true}}}) {
    const Spec spec = Spec::parse(spec_for(test, inputs));
    const auto target = static_cast<Target>(find_word(runtime().target(), kTargetNames).value());
    const RowRange rows = variants_of(spec, target).at(0);
    for (const Candidate& candidate : ranked_candidates(spec, target, rows)) {
      SCOPED_TRACE(candidate.name);
      Tuning tuning;
      tuning.choose(spec, target, rows, candidate.name);
      const Scratch scratch;
      write_file(scratch / "tuning.json", tuning.json());
      ASSERT_EQ(plan_for(spec, target, rows, Tuning::read(scratch / "tuning.json")).name, candidate.name);
      Runtime tuned(Options{.target = GetParam(), .tuning = scratch / "tuning.json"});
      check(test, inputs, {}, tuned);
    }
  }
}

TEST_P(Quantize, TheBitsDoNotDependOnMaxSms) {
  const HostTensors inputs = {{"x", varied(bf16, {168, 272})}};
  for (const char* name : {"fbgemm_row", "te_1x128", "te_128x128", "te_current", "te_delayed"}) {
    for (const int max_sms : {1, 5}) {
      check({{preset(name), false}}, inputs, {.max_sms = max_sms});
      check({{preset(name), true}}, inputs, {.max_sms = max_sms, .overlap = max_sms == 1});
    }
  }
}

KJ_TEST_ON_EACH_TARGET(Quantize);

}  // namespace
}  // namespace jit::test
