#include <random>
#include <set>

#include "compiler/plan/op.hpp"
#include "runtime/launch/binding.hpp"
#include "runtime/launch/footprint.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/targets.hpp"
#include "tests/support/tensors.hpp"
#include "tools/kernjit/run/buffer.hpp"

namespace jit::test {
namespace {

// Never dereferenced.
const void* address(i64 offset) { return reinterpret_cast<const void*>((i64{1} << 40) + offset); }

bool intersect(const Tensor& a, const Tensor& b) { return Footprint(a).intersects(Footprint(b)); }

TEST(Footprints, IntersectExactlyWhenAByteIsShared) {
  std::mt19937 random(1);
  const auto below = [&](i64 limit) { return static_cast<i64>(random() % limit); };
  const auto draw = [&](std::set<i64>& bytes) {
    const DType dtype = std::array{DType::e4m3, DType::bf16, DType::f32}[below(3)];
    const i64 start = below(24) * size_of(dtype);
    for (int byte = 0; byte < size_of(dtype); ++byte) bytes.insert(start + byte);
    std::vector<i64> shape;
    std::vector<i64> strides;
    for (i64 axes = 1 + below(3); axes > 0; --axes) {
      shape.push_back(below(20) == 0 ? 0 : 1 + below(6));
      strides.push_back(below(9) * (1 + below(4)));
      for (const i64 byte : std::exchange(bytes, {})) {
        for (i64 index = 0; index < shape.back(); ++index)
          bytes.insert(byte + index * strides.back() * size_of(dtype));
      }
    }
    return Tensor{address(start), dtype, shape, strides};
  };
  int interleaved = 0;
  for (int trial = 0; trial < 20'000; ++trial) {
    std::set<i64> first;
    std::set<i64> second;
    const Tensor a = draw(first);
    const Tensor b = draw(second);
    const bool shared = std::ranges::any_of(first, [&](i64 byte) { return second.contains(byte); });
    ASSERT_EQ(intersect(a, b), shared) << "trial " << trial;
    if (shared || first.empty() || second.empty()) continue;
    interleaved += *first.begin() < *second.rbegin() && *second.begin() < *first.rbegin() ? 1 : 0;
  }
  EXPECT_GT(interleaved, 2000);
}

TEST(Footprints, LargeViewsWithDifferentPitchesAreDecided) {
  constexpr i64 kRows = 1 << 24;
  const Tensor every_second{address(0), DType::e4m3, {kRows, 100}, {2 * 256, 1}};
  EXPECT_FALSE(intersect(every_second, {address(100), DType::e4m3, {kRows, 156}, {3 * 256, 1}}));
  EXPECT_TRUE(intersect(every_second, {address(100), DType::e4m3, {kRows, 157}, {3 * 256, 1}}));
  EXPECT_FALSE(intersect(every_second, {address(256), DType::e4m3, {kRows, 100}, {4 * 256, 1}}));
}

// Binds a spec's operands far apart, but for those that are given an offset in one shared allocation.
void place(const std::string& json, const std::map<std::string, i64>& offsets, i64 workspace = -4096) {
  const Spec spec = Spec::parse(json);
  const std::vector<OperandInfo> operands = spec.operands();
  std::vector<Argument> arguments;
  for (const OperandInfo& operand : operands) {
    const i64 offset =
        offsets.contains(operand.name) ? offsets.at(operand.name) : (std::ssize(arguments) + 1) << 36;
    arguments.push_back({operand.name, {address(offset), operand.dtype, operand.shape, operand.strides}});
  }
  const LaunchOptions options{const_cast<void*>(address(workspace)), 1 << 20};
  const Workspace layout = spec.parsed().op->workspace(Target::cpu);
  [[maybe_unused]] const Binding binding(spec.parsed(), layout, arguments, options);
}

testing::AssertionResult overlaps(const std::string& json, const std::map<std::string, i64>& offsets,
                                  const std::string& other) {
  return refuses([&] { place(json, offsets); }, "overlaps " + other + " at");
}

std::string quantize(const std::string& keys) {
  return R"({"op": "quantize", "x": {"dtype": "bf16", "shape": [8, 64]}, )" + keys + '}';
}

// q, k and v are 128 bytes each of a row of 384.
std::string kv_write(const std::string& cache, const std::string& more = "") {
  const std::string view = R"({"dtype": "bf16", "shape": [6, 2, 32], "strides": [192, 32, 1]})";
  return R"({"op": "kv_write", "rope": {}, "cos_sin": {"dtype": "bf16", "shape": [8, 32]}, "q": )" + view +
         R"(, "k": )" + view + R"(, "v": )" + view + R"(, "k_cache": )" + cache + R"(, "v_cache": )" + cache +
         more + '}';
}

const std::string kCache = R"({"dtype": "bf16", "shape": [1, 16, 2, 32]})";
const std::string kPackedOutputs = R"(, "return_kv": true, "q_out": {"strides": [192, 32, 1]},
    "k_out": {"strides": [192, 32, 1]}, "v_out": {"strides": [192, 32, 1]})";

TEST(Aliasing, K15_AnOutputMayNotOverlapAnInputAnOutputOrTheWorkspace) {
  const std::string rows = quantize(R"("recipe": "fbgemm_row")");
  EXPECT_TRUE(refuses([&] { place(rows, {{"x", 0}, {"q", 0}}); },
                      "q at 0x10000000000 overlaps x at 0x10000000000: give q memory of its own"));
  EXPECT_TRUE(overlaps(rows, {{"x", 0}, {"scale", 1020}}, "x"));
  EXPECT_NO_THROW(place(rows, {{"x", 0}, {"scale", 1024}}));
  EXPECT_TRUE(overlaps(rows, {{"q", 0}, {"scale", -28}}, "q"));
  EXPECT_NO_THROW(place(rows, {{"q", 0}, {"scale", -32}}));
  EXPECT_TRUE(
      overlaps(quantize(R"("recipe": "te_delayed")"), {{"multiplier", 0}, {"amax", 0}}, "multiplier"));

  const std::string tensor = quantize(R"("recipe": "te_current")");
  const auto needed = static_cast<i64>(Spec::parse(tensor).parsed().op->workspace(Target::cpu).bytes({}));
  EXPECT_TRUE(
      refuses([&] { place(tensor, {{"x", 0}}, 16 - needed); }, "give the workspace memory of its own"));
  EXPECT_NO_THROW(place(tensor, {{"x", 0}}, -needed));
}

TEST(Aliasing, K15_InputsMayOverlapAndColumnSlicesInterleave) {
  const std::string gemm = R"({"op": "gemm", "a": {"dtype": "e4m3", "shape": [32, 64], "strides": [128, 1]},
      "b": {"dtype": "e4m3", "shape": [32, 64], "strides": [128, 1]}, "a_scale": {"block": "row"},
      "b_scale": {"block": "row"}, "out": {"dtype": "bf16", "strides": [64, 1]}, "accumulate": true})";
  EXPECT_NO_THROW(place(gemm, {{"a", 0}, {"b", 0}, {"out", 64}}));
  EXPECT_TRUE(overlaps(gemm, {{"a", 0}, {"out", 48}}, "a"));
  EXPECT_TRUE(overlaps(gemm, {{"b", 0}, {"out", 80}}, "b"));
}

TEST(Aliasing, K15_TheCachesOfEachLayoutShareAnAllocation) {
  constexpr i64 kBlock = 16 * 2 * 32;
  for (const auto& [layout, offset] : {std::pair<std::string, i64>("blocks_first", kBlock),
                                       {"packed", 32},
                                       {"kv_first", kBlock << 22},
                                       {"hnd", kBlock << 22}}) {
    const std::string spec =
        kv_write(R"({"dtype": "e4m3", "shape": [4194304, 16, 2, 32], "layout": ")" + layout + "\"}");
    EXPECT_NO_THROW(place(spec, {{"k_cache", 0}, {"v_cache", offset}})) << layout;
    EXPECT_TRUE(overlaps(spec, {{"k_cache", 0}, {"v_cache", offset - 16}}, "k_cache")) << layout;
    EXPECT_TRUE(overlaps(spec, {{"k_cache", 0}, {"v_cache", 0}}, "k_cache")) << layout;
  }
}

TEST(Aliasing, K15_InPlaceMeansTheVerySameElements) {
  EXPECT_NO_THROW(place(kv_write(kCache, R"(, "in_place": true)"), {{"q", 0}, {"k", 128}, {"v", 256}}));
  EXPECT_TRUE(overlaps(kv_write(kCache, R"(, "in_place": true)"), {{"q", 0}, {"k", 0}}, "k"));
  EXPECT_TRUE(
      refuses([] { place(kv_write(kCache), {{"q", 0}, {"q_out", 0}}); }, "or exactly the elements of q"));
  EXPECT_TRUE(overlaps(kv_write(kCache, kPackedOutputs), {{"q", 0}, {"q_out", 384}}, "q"));
  EXPECT_TRUE(overlaps(kv_write(kCache, kPackedOutputs), {{"k", 0}, {"q_out", 0}}, "k"));

  EXPECT_NO_THROW(
      place(quantize(R"("recipe": "fbgemm_row", "norm": {}, "residual": {})"), {{"x", 0}, {"residual", 0}}));
  const std::map<std::string, i64> one_scale = {{"scale", 0}, {"scale_t", 0}};
  for (const std::string recipe : {"static", "te_current"})
    EXPECT_NO_THROW(place(quantize(R"("transpose": true, "recipe": ")" + recipe + '"'), one_scale));
  EXPECT_TRUE(overlaps(R"({"op": "quantize", "x": {"dtype": "bf16", "shape": [64, 64]}, "transpose": true,
                           "recipe": "fbgemm_row"})",
                       one_scale, "scale"));
}

class InPlace : public OnEachTarget {
 protected:
  // Launches on one allocation of random bf16 values, with each operand at an offset, and returns it.
  static std::string launch(const std::string& json, const std::map<std::string, i64>& offsets) {
    const Kernel kernel = runtime().get_kernel(json);
    const tools::Buffer memory(kBytes, on_gpu());
    memory.write(0, random_tensor(DType::bf16, {kBytes / 2}, 1).bytes);
    memory.write(kIndices, tensor_of(DType::i64, {6}, {3, 1, 4, 5, 2, 6}).bytes);
    const std::vector<OperandInfo> operands = kernel.operands();
    std::vector<Argument> arguments;
    for (const OperandInfo& info : operands)
      arguments.push_back(
          {info.name, {memory.data() + offsets.at(info.name), info.dtype, info.shape, info.strides}});
    kernel.launch(arguments);
    return memory.read(0, kBytes);
  }

  static constexpr i64 kBytes = 16384, kIndices = 16000;
};

TEST_P(InPlace, K15_KvWriteGivesWhatItGivesWithSeparateOutputs) {
  const auto with_outputs_at = [](i64 at) {
    return launch(kv_write(kCache, kPackedOutputs), {{"q", 0},
                                                     {"k", 128},
                                                     {"v", 256},
                                                     {"q_out", at},
                                                     {"k_out", at + 128},
                                                     {"v_out", at + 256},
                                                     {"k_cache", 8192},
                                                     {"v_cache", 10240},
                                                     {"cos_sin", 12288},
                                                     {"slots", kIndices},
                                                     {"positions", kIndices}});
  };
  const std::string in_place = with_outputs_at(0);
  const std::string apart = with_outputs_at(4096);
  EXPECT_TRUE(in_place.substr(0, 6 * 384) == apart.substr(4096, 6 * 384));
  EXPECT_FALSE(in_place.substr(0, 6 * 384) == apart.substr(0, 6 * 384));
  EXPECT_TRUE(in_place.substr(8192) == apart.substr(8192));
}

TEST_P(InPlace, K15_AResidualThatIsXIsDoubled) {
  const std::string after =
      launch(quantize(R"("recipe": "fbgemm_row", "norm": {}, "residual": {})"),
             {{"x", 0}, {"residual", 0}, {"weight", 1024}, {"q", 2048}, {"scale", 4096}});
  std::vector<double> doubled = values_of(random_tensor(DType::bf16, {512}, 1));
  for (double& value : doubled) value *= 2;
  EXPECT_EQ(values_of({DType::bf16, {512}, after.substr(0, 1024)}), doubled);
}

KJ_TEST_ON_EACH_TARGET(InPlace);

}  // namespace
}  // namespace jit::test
