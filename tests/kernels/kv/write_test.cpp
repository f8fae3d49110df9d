#include <bit>
#include <cmath>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "runtime/launch/driver.hpp"
#include "tests/kernels/kv/fixture.hpp"
#include "tools/kernjit/run/placed.hpp"

namespace jit::test {
namespace {

using enum DType;
using Range = KvCase::Range;
using std::int64_t;
using tools::HostTensors;

class KvWriteTest : public KvFixture {};

TEST_P(KvWriteTest, NormAndRopeOnAnyHeadAndRange) {
  for (KvCase c : kv_transform_cases()) {
    for (const int tokens : {37, 259}) {  // One for each variant.
      c.tokens = tokens;
      EXPECT_TRUE(writes_correctly(c));
    }
  }
}

TEST_P(KvWriteTest, EveryKindOfCacheAndScale) {
  for (KvCase c : kv_cache_cases()) {
    for (const int tokens : {1, 37, 259}) {
      c.tokens = tokens;
      EXPECT_TRUE(writes_correctly(c));
    }
  }
}

TEST_P(KvWriteTest, EveryPlanGivesTheSameBitsOnAnyNumberOfSms) {
  for (const KvCase& c :
       {KvCase{.q_heads = 19, .heads = 8, .channels = 128, .scale_per = "head", .in_place = true},
        KvCase{.q_heads = 0, .heads = 5, .rope = {}, .shuffle = true, .scale_per = "token_head"}}) {
    const HostTensors inputs = c.write_inputs();
    const HostTensors expected = run(c.write_spec(), inputs);
    ASSERT_TRUE(is_kv_write_of(c, inputs, expected));
    for (const auto& [plan, kernel] : every_plan(c.write_spec())) {
      for (const int max_sms : {0, 1}) {
        for (const auto& [name, output] : tools::run_kernel(kernel, inputs, {.max_sms = max_sms}))
          EXPECT_TRUE(output.bytes == expected.at(name).bytes)
              << name << ", " << plan << ", max_sms " << max_sms;
      }
    }
  }
}

TEST_P(KvWriteTest, AZeroHeadGetsTheSmallestScale) {
  const KvCase c{.tokens = 2, .scale_per = "token_head"};
  HostTensors inputs = c.write_inputs();
  for (const char* name : {"k", "v"}) std::ranges::fill(inputs[name].bytes, 0);
  const HostTensors outputs = run(c.write_spec(), inputs);
  EXPECT_TRUE(is_kv_write_of(c, inputs, outputs));
  EXPECT_EQ(std::ranges::count(values_of(outputs.at("v_scale")), 1e-8F / 448), 2 * c.heads);
}

TEST_P(KvWriteTest, NoTokensWriteNothing) { EXPECT_TRUE(writes_correctly({.tokens = 0})); }

TEST_P(KvWriteTest, K5AHeadOf46InEachAlignment) {
  EXPECT_TRUE(writes_correctly({.channels = 46, .rope = Range{0, 44}, .layout = "packed"}));
  EXPECT_TRUE(writes_correctly({.channels = 46, .scattered = true, .cache_dtype = bf16, .in_place = true}));
}

TEST_P(KvWriteTest, K8PaddingWithNanAndStalePositionsStoresNothing) {
  for (const bool shuffle : {false, true}) {
    const KvCase c{
        .tokens = 6, .q_heads = 0, .shuffle = shuffle, .scale_per = "token_head", .return_kv = true};
    HostTensors inputs = c.write_inputs();
    inputs["slots"] = tensor_of(i64, {6}, {-1, 7, -1, -0x1p63, 0x1p62, static_cast<double>(c.capacity())});
    inputs["positions"] = tensor_of(i64, {6}, {0x1p40, 3, -1, 50, -0x1p63, 0x1p31});
    for (const char* name : {"k", "v"}) {
      std::string& bytes = inputs[name].bytes;
      const size_t row = bytes.size() / 6;
      bytes = std::string(row, '\xff') + bytes.substr(row, row) + std::string(4 * row, '\xff');
    }
    EXPECT_TRUE(is_kv_write_of(c, inputs, run(c.write_spec(), inputs)));
  }
}

TEST_P(KvWriteTest, K9PartialRopeOverTensOfThousandsOfHeads) {
  EXPECT_TRUE(
      writes_correctly({.tokens = 601, .q_heads = 32, .heads = 2, .channels = 128, .rope = Range{0, 64}}));
}

TEST_P(KvWriteTest, K10MropeFollowsThreePositions) {
  EXPECT_TRUE(writes_correctly({.channels = 128, .sections = {16, 24, 24}}));
  EXPECT_TRUE(writes_correctly({.channels = 128, .sections = {24, 20, 20}, .interleaved = true}));
  EXPECT_TRUE(writes_correctly({.rope = Range{16, 48}, .gptj = true, .sections = {9, 0, 7}}));
  EXPECT_TRUE(writes_correctly({.sections = {17, 11, 4}, .interleaved = true}));
}

TEST_P(KvWriteTest, K11AnUnpagedCacheWithSeveralHeads) {
  EXPECT_TRUE(writes_correctly({.cache_dtype = bf16, .block_size = 0}));
}

// The addresses here come from the manual's table, not from the spec's strides.
TEST_P(KvWriteTest, EveryLayoutHoldsTheSameValuesInOneAllocation) {
  constexpr int64_t kBlocks = 3, kB = 32, kH = 3, kK = 64, kV = 32,
                    kTokens = 70;  // NOLINT(*-isolate-declaration)
  constexpr int64_t kBlockOfK = kB * kH * kK;
  constexpr int64_t kBlockOfBoth = kB * kH * (kK + kV);
  constexpr int64_t kMargin = 256;
  const auto offset = [&](std::string_view layout, bool shuffle, bool value, int64_t slot, int64_t h,
                          int64_t d) {
    const int64_t block = slot / kB;
    const int64_t t = slot % kB;
    const int64_t size = value ? kV : kK;
    if (layout == "packed") return block * kBlockOfBoth + (h * kB + t) * (kK + kV) + (value ? kK : 0) + d;
    const int64_t start = layout == "blocks_first"
                              ? block * kBlockOfBoth + (value ? kBlockOfK : 0)
                              : block * kB * kH * size + (value ? kBlocks * kBlockOfK : 0);
    if (shuffle && value) return start + h * kB * kV + (t / 16 * kV + d) * 16 + t % 16;
    if (shuffle) return start + h * kB * kK + (d / 16 * kB + t) * 16 + d % 16;
    return start + (layout == "hnd" ? h * kB + t : t * kH + h) * size + d;
  };

  std::vector<double> slots(kTokens);
  for (int64_t i = 0; i < kTokens; ++i) slots[i] = static_cast<double>(i < 40 ? i + 5 : 45 + i * 7 % 51);
  const HostTensors inputs = {{"k", random_tensor(bf16, {kTokens, kH, kK}, 1)},
                              {"v", random_tensor(bf16, {kTokens, kH, kV}, 2)},
                              {"slots", tensor_of(i64, {kTokens}, slots)},
                              {"k_scale", tensor_of(f32, {1}, {1})},
                              {"v_scale", tensor_of(f32, {1}, {1})}};

  for (const auto& [layout, shuffle] : {std::pair{"kv_first", false},
                                        {"blocks_first", false},
                                        {"packed", false},
                                        {"hnd", false},
                                        {"kv_first", true},
                                        {"blocks_first", true}}) {
    const KvCase c{.heads = kH,
                   .channels = kK,
                   .v_channels = kV,
                   .block_size = kB,
                   .layout = layout,
                   .shuffle = shuffle};
    const Kernel kernel = runtime().get_kernel(fmt::format(
        R"({{"op": "kv_write", "k": {{"dtype": "bf16", "shape": ["M", {0}, {1}]}}, "v": {{"shape": ["M", {0}, {2}]}}, {3}}})",
        kH, kK, kV, c.cache_keys()));
    std::string expected(kBlocks * kBlockOfBoth + 2 * kMargin, '\xff');
    const tools::Buffer& memory = allocate(expected.size());
    memory.write(0, expected);
    std::map<std::string, Tensor> caches;
    for (const OperandInfo& info : kernel.operands({{"M", kTokens}, {"blocks", kBlocks}})) {
      if (!info.name.ends_with("_cache")) continue;
      const bool value = info.name == "v_cache";
      caches[info.name] = {memory.data() + kMargin + offset(layout, shuffle, value, 0, 0, 0), e4m3,
                           info.shape, info.strides};
      const HostTensor& source = inputs.at(value ? "v" : "k");
      const std::string codes = tensor_of(e4m3, source.shape, values_of(source)).bytes;
      for (int64_t i = 0, size = source.shape[2]; i < std::ssize(codes); ++i) {
        const auto slot = static_cast<int64_t>(slots[i / size / kH]);
        expected[kMargin + offset(layout, shuffle, value, slot, i / size % kH, i % size)] = codes[i];
      }
    }
    kernel.launch(arguments_for(kernel, inputs, caches));
    EXPECT_TRUE(memory.read(0, memory.size()) == expected) << layout << (shuffle ? ", shuffled" : "");
  }
}

// Of the host's allocations, only the pages at the end are ever touched.
TEST_P(KvWriteTest, K1TheLastSlotOfAVastCacheIsWrittenAndGathered) {
  constexpr int64_t kBlocks = 524288 / 16 + 1;
  constexpr int64_t kBlockBytes = int64_t{16} * 32 * 128;
  for (const bool shuffle : {false, true}) {
    const KvCase c{.tokens = 1,
                   .q_heads = 0,
                   .heads = 32,
                   .channels = 128,
                   .norm = {},
                   .rope = {},
                   .layout = "kv_first",
                   .shuffle = shuffle};
    const std::string heads = R"({"dtype": "bf16", "shape": ["M", 32, 128]})";
    const auto spec = [&](std::string_view op) {
      return fmt::format(R"({{"op": "{0}", "k": {1}, "v": {1}, {2}}})", op, heads, c.cache_keys());
    };
    HostTensors inputs = c.write_inputs();
    inputs["slots"] = tensor_of(i64, {1}, {15});
    HostTensors small = run(spec("kv_write"), inputs);
    ASSERT_TRUE(is_kv_write_of(c, inputs, small));
    small.insert(
        {{"slots", inputs["slots"]}, {"k_scale", inputs["k_scale"]}, {"v_scale", inputs["v_scale"]}});
    const HostTensors gathered = run(spec("kv_gather"), small);

    std::map<std::string, tools::Buffer> memory;
    std::map<std::string, Tensor> caches;
    std::map<std::string, Tensor> all;
    for (const std::string part : {"k", "v"}) {
      const tools::Buffer& cache =
          memory.try_emplace(part + "_cache", kBlocks * kBlockBytes, on_gpu()).first->second;
      cache.write(cache.size() - kBlockBytes, std::string(kBlockBytes, '\xff'));
      Extents shape = c.cache_shape(part);
      shape[0] = kBlocks;
      all[part + "_cache"] = caches[part + "_cache"] = {cache.data(), e4m3, shape};
      all[part] = {memory.try_emplace(part, inputs[part].bytes.size(), on_gpu()).first->second.data(), bf16,
                   inputs[part].shape};
    }
    inputs["slots"] = tensor_of(i64, {1}, {kBlocks * 16 - 1});
    const Kernel write = runtime().get_kernel(spec("kv_write"));
    const Kernel gather = runtime().get_kernel(spec("kv_gather"));
    write.launch(arguments_for(write, inputs, caches));
    gather.launch(arguments_for(gather, inputs, all));
    for (const std::string part : {"k", "v"}) {
      EXPECT_TRUE(memory.at(part + "_cache").read((kBlocks - 1) * kBlockBytes, kBlockBytes) ==
                  small.at(part + "_cache").bytes.substr(0, kBlockBytes));
      EXPECT_TRUE(memory.at(part).read(0, memory.at(part).size()) == gathered.at(part).bytes);
    }
  }
}

TEST_P(KvWriteTest, K1AQueryPastTwoToThe31IsUpdatedInPlace) {
  constexpr int64_t kStride = int64_t{1} << 30;  // Each stride fits 32 bits, and the last offset does not.
  const KvCase c{.tokens = 3,
                 .q_heads = 1,
                 .heads = 1,
                 .v_channels = 0,
                 .norm = {},
                 .layout = "kv_first",
                 .in_place = true};
  const Kernel kernel = runtime().get_kernel(fmt::format(
      R"({{"op": "kv_write", "k": {{"dtype": "bf16", "shape": ["M", 1, 64]}}, "in_place": true, "rope": {{}},
           "q": {{"shape": ["M", 1, 64], "strides": [{}, 64, 1]}}, "cos_sin": {{"dtype": "bf16", "shape": ["P", 64]}}, {}}})",
      kStride, c.cache_keys()));
  const HostTensors inputs = c.write_inputs();
  const tools::Buffer& q = allocate(2 * (2 * kStride + 64));
  for (size_t token = 0; token < 3; ++token)
    q.write(2 * kStride * token, inputs.at("q").bytes.substr(128 * token, 128));
  kernel.launch(arguments_for(kernel, inputs, {{"q", {q.data(), bf16, {3, 1, 64}, {kStride, 64, 1}}}}));
  EXPECT_EQ(q.read(4 * kStride, 128), run(c.write_spec(), inputs).at("q").bytes.substr(256));
}

TEST_P(KvWriteTest, AGraphSeesNewSlotsPositionsAndScales) {
  if (!on_gpu()) GTEST_SKIP() << "graphs need a GPU";
  const KvCase c{.layout = "kv_first"};
  const Kernel kernel = runtime().get_kernel(c.write_spec());
  const HostTensors first = c.write_inputs(1);
  const auto operands = kernel.operands(
      {{"M", c.tokens}, {"blocks", c.cache_shape("k")[0]}, {"P", first.at("cos_sin").shape[0]}});
  std::vector<tools::PlacedTensor> placed;
  std::vector<Argument> arguments;
  arguments.reserve(operands.size());
  placed.reserve(operands.size());  // Arguments refer to them.
  for (const OperandInfo& info : operands)
    arguments.push_back(placed.emplace_back(info, first.at(info.name).bytes, true).argument());

  CUstream stream = nullptr;
  CUgraph graph = nullptr;
  CUgraphExec replay = nullptr;
  KJ_CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  KJ_CUDA(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
  kernel.launch(arguments, stream);
  KJ_CUDA(cuStreamEndCapture, stream, &graph);
  KJ_CUDA(cuGraphInstantiateWithFlags, &replay, graph, 0);

  for (const unsigned seed : {1, 2, 3}) {
    HostTensors inputs = first;
    const HostTensors fresh = c.write_inputs(seed);
    for (const Argument& argument : arguments) {
      const std::string name(argument.name);
      if (name != "slots" && name != "positions" && !name.ends_with("_scale") && !name.ends_with("_cache"))
        continue;
      const std::string& bytes = (inputs[name] = fresh.at(name)).bytes;
      KJ_CUDA(cuMemcpyHtoD, std::bit_cast<CUdeviceptr>(argument.tensor.data), bytes.data(), bytes.size());
    }
    KJ_CUDA(cuCtxSynchronize);
    KJ_CUDA(cuGraphLaunch, replay, stream);
    HostTensors outputs;
    for (size_t i = 0; i < operands.size(); ++i) {
      if (operands[i].access != Access::read) outputs[operands[i].name] = placed[i].collect();
    }
    EXPECT_TRUE(is_kv_write_of(c, inputs, outputs)) << "replay " << seed;
  }
  KJ_CUDA(cuGraphExecDestroy, replay);
  KJ_CUDA(cuGraphDestroy, graph);
  KJ_CUDA(cuStreamDestroy, stream);
}

KJ_TEST_ON_EACH_TARGET(KvWriteTest);

}  // namespace
}  // namespace jit::test
