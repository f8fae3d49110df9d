#include <set>

#include <gtest/gtest.h>
#include <jit/jit.hpp>

#include "tests/support/errors.hpp"
#include "tests/support/program.hpp"

namespace jit::test {
namespace {

using Extents = std::vector<std::int64_t>;

std::string quantize(const std::string& x, const std::string& rest) {
  return R"({"op": "quantize", "x": {)" + x + "}, " + rest + '}';
}
std::string with_x(const std::string& x) { return quantize(x, R"("recipe": "fbgemm_row")"); }
std::string with_recipe(const std::string& recipe) {
  return quantize(R"("dtype": "bf16", "shape": ["M", 256])", R"("recipe": )" + recipe);
}
std::string with(const std::string& keys) { return with_recipe(R"("fbgemm_row", )" + keys); }
std::string dequantize(const std::string& rest) {
  return R"({"op": "dequantize", "q": {"dtype": "e4m3", "shape": ["M", 256]}, )" + rest + '}';
}
std::string plain() { return with_recipe(R"("fbgemm_row")"); }

void expect_refused(const std::string& json, const std::string& message) {
  EXPECT_TRUE(refuses([&] { Spec::parse(json); }, message)) << json.substr(0, 300);
}

void expect_same(const Spec& spec, const std::string& json) {
  EXPECT_EQ(spec.canonical(), Spec::parse(json).canonical());
  EXPECT_EQ(spec.hash(), Spec::parse(json).hash());
}

// No two of these mean the same.
std::vector<std::string> distinct_specs() {
  return {
      plain(),
      with_x(R"("dtype": "f16", "shape": ["M", 256])"),
      with_x(R"("dtype": "bf16", "shape": [4, 256])"),
      with_x(R"("dtype": "bf16", "shape": ["M", "M"])"),
      with_x(R"("dtype": "bf16", "shape": ["M", "N"])"),
      with_x(R"("dtype": "bf16", "shape": ["M", 256], "strides": ["S", 1])"),
      with_x(R"("dtype": "bf16", "shape": ["M", 256], "strides": [0, 1])"),
      with_x(R"("dtype": "bf16", "shape": ["M", 256], "align": 2)"),
      with(R"("dims": {"M": {"min": 4, "max": 64, "multiple_of": 4}})"),
      with(R"("pad_to": 100)"),
      with(R"("pad_rows_to": 100)"),
      with(R"("scale_ub": {})"),
      with(R"("row_counts": {"dtype": "i32"})"),
      with(R"("row_counts": {"dtype": "i64"})"),
      with(R"("transpose": true)"),
      with(R"("transpose": true, "q_t": {"strides": ["P", 1]})"),
      with(R"("scale": {"strides": [2]})"),
      with_recipe(R"({"preset": "fbgemm_row", "format": "e5m2"})"),
      with_recipe(R"({"preset": "fbgemm_row", "pow2": true})"),
      with_recipe(R"({"preset": "fbgemm_row", "inf_to_nan": true})"),
      with_recipe(R"({"preset": "fbgemm_row", "amax_floor": 1.0000001e-12})"),
      with_recipe(R"({"preset": "fbgemm_row", "amax_floor": 1e-45})"),
      with_recipe(R"({"preset": "fbgemm_row", "amax_floor": 3.4028235e38})"),
      with_recipe(R"({"preset": "fbgemm_row", "rule": "divisor"})"),
      with_recipe(R"({"preset": "te_1x128", "scale_layout": "plain"})"),
      with_recipe(R"("te_1x128")"),
      with_recipe(R"("te_128x128")"),
      with_recipe(R"("te_current")"),
      with_recipe(R"("static")"),
      dequantize(R"("scale": {"block": "row"}, "out": {"dtype": "bf16"})"),
      dequantize(R"("scale": {"block": "row"}, "out": {"dtype": "f32"})"),
      dequantize(R"("scale": {"block": [1, 128]}, "out": {"dtype": "f32"})"),
      dequantize(R"("scale": {"block": [1, 128], "layout": "gemm"}, "out": {"dtype": "f32"})"),
  };
}

TEST(SpecForm, IsSortedJsonWithThePresetExpanded) {
  EXPECT_EQ(Spec::parse(with(R"("pad_to": 100, "dims": {"M": [1, 64]})")).canonical(),
            R"({"dims":{"M":{"max":64,"min":1}},"op":"quantize","pad_to":100,"recipe":{"amax_floor":1e-12,)"
            R"("block":"row","format":"e4m3","rule":"multiplier"},"x":{"dtype":"bf16","shape":["M",256]}})");
}

TEST(SpecForm, SpellingsOfOneMeaningAgree) {
  for (const std::string& json : {
           std::string(
               R"({"recipe": "fbgemm_row", "x": {"shape": ["M", 256], "dtype": "bf16"}, "op": "quantize"})"),
           with_x(R"("dtype": "bfloat16", "shape": ["M", 256.0])"),
           with_x(R"("dtype": "torch.bfloat16", "shape": ["M", 2.56e2])"),
           with_x(R"("dtype": " Torch.BFloat16", "shape": ["M", 256])"),
           with_x(R"("dtype": "BF16", "shape": ["M", 256], "strides": [256, 1], "align": 16)"),
           with_recipe(R"("FBGEMM_Row")"),
           with_recipe(R"({"preset": "fbgemm_row", "format": "float8_e4m3fn", "pow2": false})"),
           with_recipe(
               R"({"block": "row", "rule": "multiplier", "amax_floor": 1e-12, "scale_layout": "plain"})"),
           with_recipe(R"({"preset": "mslk_row", "rule": "multiplier", "amax_floor": 0.000000000001})"),
           with(R"("transpose": false, "pad_to": 128, "pad_rows_to": 1, "dims": {})"),
           with(R"("q": {"dtype": "e4m3", "shape": ["M", 256]}, "scale": {"align": 4, "strides": [1]})"),
           with(R"("dims": {"M": {"min": 0, "multiple_of": 1}})"),
           "\xef\xbb\xbf// A comment\r\n" + with("/* another */\r\n\t\"transpose\": false") + "\r\n",
       }) {
    SCOPED_TRACE(json);
    expect_same(Spec::parse(json), plain());
  }
}

TEST(SpecForm, TheHashLeavesOutNamesAndBounds) {
  const Spec spec = Spec::parse(plain());
  for (const std::string& json :
       {with_x(R"("dtype": "bf16", "shape": ["tokens", 256])"), with(R"("dims": {"M": [1, 9]})")}) {
    EXPECT_EQ(Spec::parse(json).hash(), spec.hash());
    EXPECT_NE(Spec::parse(json).canonical(), spec.canonical());
  }
  EXPECT_EQ(Spec::parse(with_x(R"("dtype": "f32", "shape": ["A", "B"])")).hash(),
            Spec::parse(with_x(R"("dtype": "f32", "shape": ["B", "A"])")).hash());
}

TEST(SpecForm, DifferentMeaningsHaveDifferentHashes) {
  std::set<std::string> hashes;
  for (const std::string& json : distinct_specs())
    EXPECT_TRUE(hashes.insert(Spec::parse(json).hash()).second) << json;
}

TEST(SpecForm, ParsesBackToItself) {
  for (const std::string& json : distinct_specs())
    expect_same(Spec::parse(Spec::parse(json).canonical()), json);
}

TEST(SpecForm, TypedSpecsEqualTheirJson) {
  const TensorSpec x = {.dtype = DType::bf16, .shape = {"M", 256}};
  expect_same(QuantizeSpec{.x = x, .recipe = {.preset = "fbgemm_row"}}, plain());
  expect_same(QuantizeSpec{.x = x,
                           .recipe = {.format = DType::e5m2,
                                      .block = std::array<std::int64_t, 2>{1, 32},
                                      .rule = "divisor",
                                      .amax_floor = 1e-10F,
                                      .pow2 = true,
                                      .scale_layout = "gemm",
                                      .inf_to_nan = true},
                           .pad_to = 100,
                           .pad_rows_to = 16,
                           .transpose = true,
                           .scale_ub = TensorSpec{},
                           .row_counts = TensorSpec{.dtype = DType::i64},
                           .q = TensorSpec{.align = 1},
                           .scale = TensorSpec{.align = 8},
                           .q_t = TensorSpec{.strides = {"P", 1}},
                           .scale_t = TensorSpec{.align = 16},
                           .dims = {{"M", {.min = 1, .max = 99}}, {"P", {.multiple_of = 16}}}},
              with_recipe(R"({"format": "e5m2", "block": [1, 32], "rule": "divisor", "amax_floor": 1e-10,
                  "pow2": true, "scale_layout": "gemm", "inf_to_nan": true},
                  "pad_to": 100, "pad_rows_to": 16, "transpose": true,
                  "scale_ub": {}, "row_counts": {"dtype": "i64"}, "q": {"align": 1}, "scale": {"align": 8},
                  "q_t": {"strides": ["P", 1]}, "scale_t": {"align": 16},
                  "dims": {"M": [1, 99], "P": {"multiple_of": 16}})"));
  expect_same(DequantizeSpec{.q = {.dtype = DType::e4m3, .shape = {"M", 256}},
                             .scale = {.block = "row", .strides = {0}},
                             .out = {.dtype = DType::f16}},
              dequantize(R"("scale": {"block": "row", "strides": [0]}, "out": {"dtype": "f16"})"));
  EXPECT_TRUE(refuses([&] { return Spec(QuantizeSpec{.x = x, .recipe = {.preset = "fbgem_row"}}); },
                      R"($.recipe.preset is "fbgem_row": did you mean "fbgemm_row"?)"));
}

TEST(SpecOperands, SayWhatToAllocate) {
  const Spec spec = Spec::parse(quantize(R"("dtype": "bf16", "shape": ["M", 300], "strides": ["S", 1])",
                                         R"("recipe": "te_1x128", "pad_to": 128, "dims": {"M": [0, 9]})"));
  const std::vector<OperandInfo> operands = spec.operands({{"M", 5}, {"S", 512}});
  ASSERT_EQ(operands.size(), 3);
  EXPECT_EQ(operands[0].bytes, (4 * 512 + 300) * 2);
  EXPECT_EQ(operands[0].access, Access::read);
  EXPECT_EQ(operands[1].name, "q");
  EXPECT_EQ(operands[1].shape, (Extents{5, 384}));
  EXPECT_EQ(operands[1].align, 16);
  EXPECT_EQ(operands[2].strides, (Extents{8, 1}));
  EXPECT_EQ(operands[2].access, Access::write);
  EXPECT_EQ(operands[2].align, 4);
  EXPECT_EQ(spec.operands({{"M", 0}, {"S", 512}})[1].bytes, 0);

  EXPECT_TRUE(refuses([&] { spec.operands({{"M", 5}}); }, "no value is given for the dimension S"));
  EXPECT_TRUE(refuses([&] { spec.operands({{"M", 10}, {"S", 1}}); }, "M is 10: the spec allows 0 to 9"));
  EXPECT_TRUE(refuses([&] { spec.operands({{"M", 9}, {"S", 1LL << 47}}); }, "x would span more than 2^48"));
}

TEST(SpecOperands, AnEmptyOutputDoesNotOverlap) {
  const Spec spec = Spec::parse(with_x(R"("dtype": "bf16", "shape": [3, 0, "N"])"));
  EXPECT_EQ(spec.operands({{"N", 8}}).at(1).bytes, 0);
}

TEST(SpecErrors, TextThatIsNotOneJsonObject) {
  expect_refused(" \n", "not valid JSON: it is empty");
  expect_refused("{\n\"op\": \"quantize\",\r\n}", "remove the comma before } (line 2)");
  expect_refused("[1, 2, ]", "remove the comma before ]");
  expect_refused("\n```json\n{}\n```", "remove the code fence, ``` (line 2)");
  expect_refused("{\n'op': 1}", "straight double quotes (line 2)");
  expect_refused("{\n\u201cop\u201d: 1}", "straight double quotes (line 2)");
  expect_refused("{\n\"op\" 1}", "not valid JSON: parse error at line 2");
  expect_refused("[\u00a0]", "last read: '[?'");  // Half a character would not be text.
  expect_refused(plain() + plain(), "not valid JSON");
  expect_refused(plain() + '\0' + plain(), "not valid JSON");
  expect_refused(with(R"("pad_to": 1e999)"), "not valid JSON");
  expect_refused("[1]", "$ is [1]: expected an object");
  expect_refused(R"({"kernels": []})", "expected one spec here, not a manifest");
}

TEST(SpecErrors, GiveTheLine) {
  const auto errors = Manifest::parse(R"({"kernels": [
    {"op": "amax", /* two
     lines */ "x": {"dtype": "f32", "shape": [4,
                                              -1
                                             ]}},
    {"op": "amax",
     "x":
       {"shape": [4]}},
    {}]})")
                          .errors;
  ASSERT_EQ(errors.size(), 3U);
  EXPECT_TRUE(holds(errors[0], "shape[1] is -1") && holds(errors[0], "(line 4)")) << errors[0];
  EXPECT_TRUE(holds(errors[1], "dtype is missing") && holds(errors[1], "(line 7)")) << errors[1];
  EXPECT_TRUE(holds(errors[2], "op is missing") && holds(errors[2], "(line 9)")) << errors[2];
  expect_refused("{\"a\": 1,\n\"a\": 2}", "given twice (line 2)");
  EXPECT_FALSE(refuses([] { Spec::parse("{}\n"); }, "line"));
}

TEST(SpecErrors, Limits) {
  expect_refused(std::string(100000, '['), "nested deeper than 32 levels");
  expect_refused(plain() + std::string(16 << 20, ' '), "larger than the limit of 16 MiB");
  std::string many = "[";
  for (int i = 0; i < 500'000; ++i) many += "0,";
  expect_refused(many + "0]", "a file holds at most 500000 values");
  expect_refused(std::string(15 << 20, '\n') + 'x', "a string, a comment or a gap is longer than 2 MiB");
  expect_refused(with_x(R"("dtype": "f32", "shape": [4294967296, 4294967296])"),
                 "spans at most 2^48 elements");
  expect_refused(with_x(R"("dtype": "f32", "shape": [3, 2], "strides": [281474976710656, 1])"),
                 "at most 2^48");
  expect_refused(with_recipe('"' + std::string(1000, 'a') + '"'), "aaa...: allowed: fbgemm_row, ");
}

TEST(SpecErrors, UnknownAndRepeatedKeys) {
  expect_refused(with(R"("padto": 8)"), R"($.padto is 8: unknown key; did you mean "pad_to"?)");
  expect_refused(with(R"("q": {"stride": [1]})"),
                 R"($.q.stride is [1]: unknown key; did you mean "strides"?)");
  expect_refused(with(R"("zebra": 1)"), "$.zebra is 1: unknown key; allowed: x, recipe, ");
  expect_refused(with(R"("a\u001b": 1)"), R"($["a\u001b"] is 1)");
  expect_refused(with_recipe(R"({"preset": "static", "fmt": 1})"), "$.recipe.fmt is 1: unknown key");
  expect_refused(with(R"("dims": {"M": {"maximum": 1}})"), "$.dims.M.maximum is 1: unknown key");
  expect_refused(dequantize(R"("scale": {"blok": "row"})"), R"(did you mean "block"?)");
  expect_refused(with(R"("q": {"align": 1, "align": 1})"), "$.q.align: this key is given twice");
  expect_refused(R"({"kernels": [{}, {"op": 1, "op": 2}]})", "$.kernels[1].op: this key is given twice");
}

TEST(SpecErrors, Operands) {
  expect_refused("{}", "$.op is missing: allowed: quantize, dequantize");
  expect_refused(R"({"op": "quantise"})", R"($.op is "quantise": did you mean "quantize"?)");
  expect_refused(R"({"op": "quantize"})", "$.x is missing: this operand is required");
  expect_refused(with_x(R"("shape": [4])"), "$.x.dtype is missing: allowed: bf16, f16, f32");
  expect_refused(with_x(R"("dtype": "int32", "shape": [4])"), R"($.x.dtype is "int32": )");
  expect_refused(with_x(R"("dtype": "f32", "shape": [])"),
                 "$.x.shape is []: expected a list of 1 to 4 entries");
  expect_refused(with_x(R"("dtype": "f32", "shape": [4, -1])"),
                 "$.x.shape[1] is -1: expected a whole number from 0");
  expect_refused(with_x(R"("dtype": "f32", "shape": [4.5])"), "$.x.shape[0] is 4.5: expected a whole number");
  expect_refused(with_x(R"("dtype": "f32", "shape": ["128"])"),
                 "expected a number without quotes, or a name");
  expect_refused(with_x(R"("dtype": "f32", "shape": ["M]; x"])"),
                 "expected a number without quotes, or a name");
  expect_refused(with(R"("q": {"strides": [1]})"), "$.q.strides is [1]: expected a list of 2");
  expect_refused(with(R"("q": {"strides": [255, 1]})"),
                 "elements of an output of shape [M, 256] would overlap");
  expect_refused(with(R"("q": {"shape": ["M", 128]})"), "the rest of the spec makes it [M, 256]");
  expect_refused(with(R"("q": {"dtype": "e5m2"})"), R"($.q.dtype is "e5m2": )");
  expect_refused(with(R"("q": {"align": 24})"), "$.q.align is 24: expected a power of two");
  expect_refused(with(R"("scale": {"align": 2})"), "expected a whole number from 4 to 4096");
  expect_refused(with(R"("scale_ub": 1200)"), "$.scale_ub is 1200: expected an object");
  expect_refused(with(R"("row_counts": {})"), "$.row_counts.dtype is missing: allowed: i32, i64");
  expect_refused(dequantize(R"("out": {"dtype": "f32"})"),
                 "$.scale.block is missing: say what shares a scale");
  expect_refused(dequantize(R"("scale": {"block": "row"})"), "$.out.dtype is missing");
}

TEST(SpecErrors, Dims) {
  expect_refused(with(R"("dims": {"N": [1, 2]})"), "$.dims.N is [1,2]: no shape or stride has this name");
  expect_refused(with(R"("dims": {"M": 8})"), "$.dims.M is 8: expected [min, max], or an object");
  expect_refused(with(R"("dims": {"M": [8, 4]})"), "$.dims.M[1] is 4: expected a whole number from 8");
  expect_refused(with(R"("dims": {"M": {"multiple_of": 0}})"), "$.dims.M.multiple_of is 0");
  expect_refused(with(R"("dims": {"M": {"min": 1, "max": 7, "multiple_of": 8}})"), "no multiple lies within");
  expect_refused(with(R"("dims": [])"), "$.dims is []: expected an object");
}

TEST(SpecErrors, RecipesAndOptions) {
  expect_refused(with_recipe("7"), "$.recipe is 7: allowed: fbgemm_row, ");
  expect_refused(with_recipe(R"({"block": "row"})"), "$.recipe.rule is missing: allowed: multiplier, ");
  expect_refused(with_recipe(R"({"rule": "multiplier"})"), "$.recipe.block is missing: without a preset");
  expect_refused(with_recipe(R"({"rule": "multiplier", "block": 128})"),
                 R"(expected "tensor", "row" or [rows)");
  expect_refused(with_recipe(R"({"rule": "multiplier", "block": [0, 8]})"), "$.recipe.block[0] is 0");
  expect_refused(with_recipe(R"({"rule": "divisor", "block": "row"})"),
                 "the rule divisor needs a floor above 0");
  expect_refused(with_recipe(R"({"preset": "deepgemm_1x128", "amax_floor": 1e-60})"),
                 "needs a floor above 0");
  expect_refused(with_recipe(R"({"preset": "mslk_row", "amax_floor": -1})"),
                 "expected a float32 of 0 or more");
  expect_refused(with_recipe(R"({"preset": "mslk_row", "amax_floor": 1e39})"),
                 "expected a float32 of 0 or more");
  expect_refused(with_recipe(R"({"preset": "static", "block": "row"})"), R"(needs the block "tensor")");
  expect_refused(with_recipe(R"({"preset": "static", "pow2": true})"), "takes its scale as it is");
  expect_refused(with_recipe(R"({"preset": "static", "amax_floor": 1})"), "takes its scale as it is");
  expect_refused(with_recipe(R"("static", "scale_ub": {})"), "takes its scale as it is");
  expect_refused(with(R"("pad_to": 0)"), "$.pad_to is 0: expected a whole number from 1");
  expect_refused(with(R"("transpose": 1)"), "$.transpose is 1: expected true or false");
  expect_refused(with(R"("q_t": {})"), R"($.q_t is {}: this needs "transpose": true)");
  for (const std::string key : {R"("transpose": true)", R"("pad_rows_to": 2)", R"("row_counts": {})"}) {
    expect_refused(quantize(R"("dtype": "f32", "shape": [8])", R"("recipe": "te_current", )" + key),
                   "this needs an x of rank 2 or more");
  }
}

TEST(Manifests, ABadSpecDoesNotHideTheOthers) {
  const Scratch scratch;
  const std::string file = scratch / "model.json";
  write_file(file, R"({"kernels": [)" + plain() + ", 7, " + with(R"("pad_to": 3)") + "]}");
  const Manifest manifest = Manifest::read(file);
  ASSERT_EQ(manifest.items.size(), 2);
  EXPECT_EQ(manifest.items[1].place, file + ": $.kernels[2]");
  EXPECT_EQ(manifest.errors, std::vector{file + ": $.kernels[1] is 7: expected an object"});

  EXPECT_EQ(Manifest::parse(plain()).items.size(), 1);
  EXPECT_TRUE(Manifest::parse(R"({"kernels": []})").items.empty());
  EXPECT_TRUE(refuses([] { Manifest::parse(R"({"kernels": [], "op": 1})"); }, "$.op is 1: unknown key"));
  EXPECT_TRUE(refuses([&] { Manifest::read(scratch / "absent"); }, "absent: No such file"));
  EXPECT_TRUE(refuses([&] { Spec::read(scratch.path()); }, "Is a directory"));
}

}  // namespace
}  // namespace jit::test
