#include "compiler/expression/expression.hpp"

#include "compiler/emit/emit.hpp"
#include "compiler/plan/planner.hpp"
#include "tests/kernels/gemm/fixture.hpp"
#include "tests/support/compiles.hpp"
#include "tests/support/errors.hpp"

namespace jit::test {
namespace {

using enum DType;

const Words kNames = {"y", "gain"};

std::string repeated(const std::string& part, size_t count) {
  std::string text;
  for (size_t i = 0; i < count; ++i) text += part;
  return text;
}

GemmSpec with(std::optional<std::string> epilogue, InputSpecs inputs = {}) {
  GemmSpec spec = gemm_of({"M", 512}, {256, 512});
  spec.epilogue = std::move(epilogue);
  spec.inputs = std::move(inputs);
  return spec;
}

TEST(Expression, IsWrittenBackWithNoSpareBrackets) {
  for (const auto& [typed, shown] : {std::pair{" ((y))*gain\n+1.0", "y * gain + 1"},
                                     {"(y + 1) * (gain - .5e1)", "(y + 1) * (gain - 5)"},
                                     {"(y - 1) - (2 - gain)", "y - 1 - (2 - gain)"},
                                     {"y * (2 * gain) / (y / 3)", "y * (2 * gain) / (y / 3)"},
                                     {"(-y) * -(gain * 2) - (-(-1))", "-y * -(gain * 2) - --1"},
                                     {"(y<1)==(gain>=(2+y))", "(y < 1) == (gain >= 2 + y)"},
                                     {"clamp ( (y), -1e-3,1E+20 )", "clamp(y, -0.001, 1e+20)"}}) {
    EXPECT_EQ(Expression::parse(typed, kNames).text(kNames), shown);
    EXPECT_EQ(Expression::parse(shown, kNames).text(kNames), shown);
  }
}

TEST(Expression, ARefusalGivesTheColumnAndTheCause) {
  for (const auto& [text, cause] :
       {std::pair{"", "column 1, expected a number, a name or '(', but the text ends"},
        {"y + gian", R"(column 5, "gian" is not known, nor among the "inputs"; did you mean "gain"?)"},
        {"2 * gelu_tahn(y)", R"(column 5, there is no function "gelu_tahn"; did you mean "gelu_tanh"?)"},
        {"add(y, 1)", R"(there is no function "add")"},
        {"relu", "column 1, relu is a function"},
        {"y + clamp(y, 1)", "column 5, clamp takes 3 arguments, not 2"},
        {"exp()", "exp takes 1 argument, not 0"},
        {"min(y, )", "column 8, expected a number"},
        {"(y + 1", "column 7, expected an operator or ')'"},
        {"y)", "column 2, expected an operator or the end, but found ')'"},
        {"2y", "column 2, expected an operator"},
        {"y ** 2", "there are no powers"},
        {"y ^ 2", "column 3, there are no powers"},
        {"0 < y < 1", "column 7, comparisons do not chain"},
        {"y * 1e39", "column 5, the number is outside the range of float32"},
        {"y * .", "column 5, expected a number"},
        {"y − 1", "column 3, expected an operator or the end, but found a character that is not printable"},
        {"y; trap()", "column 2"}}) {
    EXPECT_TRUE(refuses([&, text = text] { Expression::parse(text, kNames); }, cause)) << text;
  }
}

TEST(Expression, HasLimits) {
  const auto parsing = [](std::string text) {
    return [text = std::move(text)] { Expression::parse(text, kNames); };
  };
  const auto nested = [](size_t depth) { return repeated("(", depth) + 'y' + repeated(")", depth); };
  EXPECT_NO_THROW(parsing(nested(64))());
  EXPECT_TRUE(refuses(parsing(nested(65)), "nests at most 64 deep"));
  EXPECT_TRUE(refuses(parsing(repeated("-", 4000) + 'y'), "nests at most 64 deep"));
  EXPECT_NO_THROW(parsing('y' + repeated("+1", 256))());
  EXPECT_TRUE(refuses(parsing('y' + repeated("+1", 257)), "at most 256 operations"));
  EXPECT_TRUE(refuses(parsing('y' + repeated(" ", 4096)), "at most 4096 characters"));
  EXPECT_TRUE(refuses(parsing('y' + repeated("+1e15", 256)), "at most 4096 characters, also with spaces"));
}

TEST(Formula, SpellingDoesNotChangeTheHash) {
  const auto hash = [](const GemmSpec& spec) { return Spec(spec).hash(); };
  GemmSpec swiglu = with({});
  swiglu.activation = "swiglu";
  EXPECT_EQ(hash(with("(silu(gate))*up")), hash(swiglu));
  EXPECT_EQ(hash(with("( y )")), hash(with({})));
  EXPECT_EQ(hash(with("min(y,1e1)")), hash(with("min(y, (10.0))")));
  EXPECT_NE(hash(with("min(y, 10)")), hash(with("min(y, 11)")));
  EXPECT_NE(hash(with("y + r", {{"r", {f32, {256}}}})), hash(with("y + r", {{"r", {f32, {"M", 256}}}})));
}

TEST(Formula, TheCanonicalFormParsesBackAndNoNameReachesTheSource) {
  const Spec spec = with("y*my_gain+asm", {{"my_gain", {f32, {1}}}, {"asm", {f16, {"M", 256}, {"S", 1}, 2}}});
  EXPECT_TRUE(holds(spec.canonical(), R"("epilogue":"y * my_gain + asm")"));
  EXPECT_EQ(Spec::parse(spec.canonical()).canonical(), spec.canonical());
  const std::string source = emit(spec, plan_for(spec, Target::cpu, {}), Target::cpu).text;
  for (const char* name : {"my_gain", "asm"}) EXPECT_EQ(source.find(name), std::string::npos) << source;
}

TEST(Formula, BadInputsAreNamed) {
  const TensorSpec column{f32, {256}};
  InputSpecs many;
  for (const char letter : std::string("cdefghijk")) many[{letter}] = column;
  GemmSpec both = with("y");
  both.activation = "swiglu";
  for (const auto& [spec, cause] :
       {std::pair{with("y + r"), R"($.epilogue is "y + r": at column 5)"},
        {with("y", {{"r", column}}), R"(the "epilogue" does not use this input)"},
        {with({}, {{"r", column}}), "$.inputs.r"},
        {with("y + bias", {{"bias", column}}), "give the input another"},
        {with("y * gate", {{"gate", column}}), "give the input another"},
        {with("y", {{"a/b", column}}), "a name has up to 64 letters"},
        {with("y * up"), "use either y or its halves"},
        {with("gate + r", {{"r", column}}), "does not broadcast to the result's shape, [M, 128]"},
        {with("y + r", {{"r", {f32, {"T", 256}}}}), "does not broadcast"},
        {with("y + r", {{"r", {f32, {1, "M", 256}}}}), "$.inputs.r.shape"},
        {with("y + r", {{"r", {i32, {256}}}}), "$.inputs.r.dtype"},
        {with("y", many), "at most 8 inputs"},
        {both, "give either"}}) {
    EXPECT_TRUE(refuses([&, &spec = spec] { (void)Spec(spec); }, cause));
  }
}

TEST(FormulaCompiles, EachFunctionAndEachKindOfInput) {
  const std::string functions =
      "where(abs(y) < 1, exp(y) / log(r), sqrt(y) - rsqrt(r)) + tanh(y) * sigmoid(y) + erf(y) * relu(y) + "
      "gelu(y) * clamp(silu(y), 0, 1)";
  GemmSpec all = with(functions, {{"r", {f16, {"M", 1}}}});
  all.dims = {{"M", {.max = 8}}};
  for (const Target target : kGpuTargets) expect_compiles_cleanly(Spec(all).canonical(), target);

  for (GemmSpec spec : {gemm_of({4096, 2048}, {7168, 2048}),
                        gemm_of({4096, 2048}, {7168, 2048}, per_block(1), per_block(128))}) {
    spec.fast_accum = true;
    spec.epilogue = "gelu_tanh(y) * gain + r";
    spec.inputs = {{"gain", {f32, {7168}}}, {"r", {bf16, {4096, 7168}}}};
    expect_compiles_cleanly(Spec(spec).canonical(), Target::sm_90a);
  }

  const QuantizeSpec smoothed{.x = {bf16, {4096, 7168}},
                              .recipe = {"te_1x128"},
                              .prologue = "x * smooth * by_row",
                              .inputs = {{"smooth", {f32, {7168}}}, {"by_row", {bf16, {4096, 1}}}}};
  QuantizeSpec transposed = smoothed, normed = smoothed;
  transposed.transpose = true;
  normed.norm = NormSpec{};
  for (const Spec& spec : std::vector<Spec>{smoothed, transposed, normed})
    expect_compiles_cleanly(spec.canonical(), Target::sm_90a);
}

}  // namespace
}  // namespace jit::test
