// What users of other attention libraries have suffered.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "compiler/backend/backends.hpp"
#include "runtime/launch/driver.hpp"
#include "runtime/loading/loader.hpp"
#include "tests/kernels/attention/fixture.hpp"
#include "tools/kernjit/run/buffer.hpp"

namespace jit::test {
namespace {

using enum DType;
using tools::Buffer;

class AttentionHazards : public AttentionFixture {};

void edit(HostTensor& tensor, const std::function<void(std::vector<double>&)>& change) {
  std::vector<double> values = values_of(tensor);
  change(values);
  tensor = tensor_of(tensor.dtype, tensor.shape, values);
}

// A kernel's operands, dense, in memory that stays put between launches.
class Resident {
 public:
  Resident(Kernel kernel, const DimValues& dims)
      : kernel_(std::move(kernel)),
        operands_(kernel_.operands(dims)),
        workspace_(kernel_.workspace_bytes_for(dims), kernel_.target() != "cpu") {
    for (const OperandInfo& operand : operands_)
      buffers_.try_emplace(operand.name, operand.bytes, kernel_.target() != "cpu");
  }

  const Buffer& operator[](const std::string& name) const { return buffers_.at(name); }

  // A tensor that is smaller than its operand goes to the end of it.
  void write(const HostTensors& tensors) const {
    for (const auto& [name, tensor] : tensors)
      buffers_.at(name).write(buffers_.at(name).size() - tensor.bytes.size(), tensor.bytes);
  }

  void launch(Stream stream = nullptr) const {
    std::vector<Argument> arguments;
    for (const OperandInfo& operand : operands_)
      arguments.push_back({operand.name, {buffers_.at(operand.name).data(), operand.dtype, operand.shape}});
    kernel_.launch(arguments, stream, {workspace_.data(), workspace_.size()});
  }

  HostTensors outputs() const {
    HostTensors tensors;
    for (const OperandInfo& operand : operands_) {
      if (operand.access == Access::read) continue;
      tensors[operand.name] = {operand.dtype, operand.shape,
                               buffers_.at(operand.name).read(0, operand.bytes)};
    }
    return tensors;
  }

 private:
  Kernel kernel_;
  std::vector<OperandInfo> operands_;
  Buffer workspace_;
  std::map<std::string, Buffer> buffers_;
};

// Null on `cpu`.
Stream new_stream(bool on_gpu) {
  CUstream stream = nullptr;
  if (on_gpu) KJ_CUDA(cuStreamCreate, &stream, CU_STREAM_DEFAULT);
  return stream;
}

// Every case has NaN past its sequences' ends, and anything in its spare columns.
TEST_P(AttentionHazards, A1ABlockOutsideTheCacheIsHidden) {
  for (const auto& [index_dtype, cache_dtype] : {std::pair{i32, e4m3}, {i64, bf16}}) {
    for (const Sequences& sequences : {decode(), mixed()}) {
      const AttentionCase c{.sequences = sequences,
                            .cache_dtype = cache_dtype,
                            .index_dtype = index_dtype,
                            .scale_per = "token_head",
                            .lse = true};
      HostTensors inputs = c.inputs();
      const double outside[] = {-1, 1.0 * c.dims().at("blocks"), index_dtype == i32 ? -0x1p31 : 0x1p32,
                                0x1p28};
      edit(inputs["block_table"], [&](auto& table) {
        for (size_t i = 0; i < table.size(); i += 3) table[i] = outside[i % 4];
      });
      check(c, inputs);
    }
  }
}

TEST_P(AttentionHazards, A1LengthsMayHoldAnything) {
  for (const auto& [index_dtype, rows] : {std::pair{i32, 1}, {i32, 40}, {i64, 3}}) {
    const AttentionCase c{
        .sequences = Sequences(5, {rows, 100}), .index_dtype = index_dtype, .poison = false};
    HostTensors inputs = c.inputs();
    const double huge = index_dtype == i32 ? 0x1p31 - 1 : 0x1p32 + 5;
    inputs["seq_lens"] = tensor_of(index_dtype, {5}, {huge, -1, 150, -huge, 100});
    check(c, inputs);
  }
}

TEST_P(AttentionHazards, A1AWindowMayLieFarPastTheTable) {
  const AttentionCase c{
      .sequences = {{1, 100}, {40, 100}, {1, 100}}, .page = 1, .window = 128, .poison = false};
  HostTensors inputs = c.inputs();
  inputs["seq_lens"] = tensor_of(i32, {3}, {0x1p31 - 1, 0x1p31 - 1, 100});
  check(c, inputs);
}

TEST_P(AttentionHazards, A1StartsMayHoldAnything) {
  for (const int rows : {2, 70}) {
    const AttentionCase c{.sequences = Sequences(4, {rows, 150}), .lse = true};
    HostTensors inputs = c.inputs();
    inputs["q_starts"] = tensor_of(i32, {5}, {-0x1p31, -3, 3, 4.0 * rows + 1, 0x1p31 - 1});
    check(c, inputs);

    // Sequences that overlap give unspecified rows. These are still written, and nothing else is.
    for (const std::vector<double>& starts :
         {std::vector<double>{7, 5, 3, 1, 0}, {0, 0x1p31 - 1, -0x1p31, 0x1p30, 0}, {1, 6, 2, 7, 5}}) {
      inputs["q_starts"] = tensor_of(i32, {5}, starts);
      for (const auto& [name, kernel] : every_plan(c.spec(), c.rows())) {
        const std::vector<double> out = values_of(tools::run_kernel(kernel, inputs).at("out"));
        EXPECT_TRUE(std::ranges::none_of(out, [](double value) { return std::isnan(value); })) << name;
      }
    }
  }
}

TEST_P(AttentionHazards, A2ALongContextOfNearlyEqualLogits) {
  for (const DType cache_dtype : {e4m3, bf16}) {
    check({.sequences = {{on_gpu() ? 3 : 1, 131'072}},
           .kv_heads = 1,
           .group = on_gpu() ? 8 : 1,
           .channels = on_gpu() ? 128 : 16,
           .cache_dtype = cache_dtype,
           .lse = true,
           .q_deviation = 0.02,
           .v_mean = 5});
  }
}

// Left in the tensor cores over so many keys, the sums would come out too small. batch_invariant keeps the
// parts long, and the table repeats its blocks.
TEST_P(AttentionHazards, A2MillionsOfKeysOfOneSign) {
  constexpr int kStored = 4096, kPage = 256;
  const int repeats = on_gpu() ? 1024 : 4;
  for (const int rows : {1, 5}) {
    const AttentionCase c{.sequences = {{rows, kStored}},
                          .kv_heads = 1,
                          .channels = 64,
                          .page = kPage,
                          .causal = false,
                          .batch_invariant = true,
                          .v_mean = 5,
                          .poison = false};
    HostTensors inputs = c.inputs();
    const AttentionReference reference(c, inputs);
    const std::string once = inputs.at("block_table").bytes.substr(0, sizeof(int) * kStored / kPage);
    inputs["block_table"] = {DType::i32, {1, std::int64_t{repeats} * kStored / kPage}};
    for (int i = 0; i < repeats; ++i) inputs["block_table"].bytes += once;
    inputs["seq_lens"] = tensor_of(DType::i32, {1}, {static_cast<double>(repeats) * kStored});
    EXPECT_TRUE(reference.matches(run(c.spec(), inputs))) << rows << " rows";
  }
}

// At 12 above the rest, the one key weighs as much as all of them, though each is under 2^-17 of it.
TEST_P(AttentionHazards, A2OneLogitFarAboveTheRest) {
  constexpr int kLength = 131'072;
  const AttentionCase c{.sequences = {{1, kLength}},
                        .has_starts = false,
                        .kv_heads = 1,
                        .channels = on_gpu() ? 128 : 16,
                        .k_deviation = 0.01,
                        .v_mean = 2};
  const HostTensors flat = c.inputs();
  const std::vector<double> table = values_of(flat.at("block_table"));
  const double per_unit_of_q = 448 * values_of(flat.at("k_scale"))[0] / std::sqrt(c.channels);
  for (const int position : {0, 77'777, kLength - 1}) {
    HostTensors inputs = flat;
    const auto slot = static_cast<size_t>(table[position / c.page]) * c.page + position % c.page;
    inputs["k_cache"].bytes[slot * c.channels] = tensor_of(e4m3, {1}, {448}).bytes[0];
    inputs["v_cache"].bytes.replace(slot * c.channels, c.channels, c.channels,
                                    tensor_of(e4m3, {1}, {256}).bytes[0]);
    edit(inputs["q"], [&](auto& q) {
      for (int head = 0; const double logit : {9, 12, 15, 100})
        q[c.channels * head++] = logit / per_unit_of_q;
    });
    check(c, inputs);
  }
}

TEST_P(AttentionHazards, A2AScoreThatHidesKeysByAHugeTerm) {
  const auto value = [](auto& v) { return v.s - 1e8 * (v.kv_pos < v.q_pos - 100); };
  const AttentionCase c{.sequences = {{1, 1000}, {40, 1000}},
                        .score = {"s - 1e8 * (kv_pos < q_pos - 100)", value}};
  check(c, c.inputs());
}

TEST_P(AttentionHazards, A3RowsWithNothingToSeeGetZeros) {
  for (const bool sinks : {false, true}) {
    const auto with = [&](const Sequences& sequences, int before, int after) {
      check(
          {.sequences = sequences, .rows_before = before, .rows_after = after, .sinks = sinks, .lse = true});
    };
    with({{1, 0}, {1, 70}, {0, 0}, {5, 2}, {1, 0}}, 2, 3);
    with({{150, 0}, {140, 9}}, 70, 200);
    with({}, 0, 5);
    with({{0, 40}}, 0, 0);
    with({}, 0, 0);
  }
  check({.sequences = {{1, 0}, {1, 200}, {1, 0}}, .has_starts = false});
  check({.sequences = {{5, 2}, {40, 0}, {70, 66}}, .causal = false});
}

TEST_P(AttentionHazards, A3ATableOrACacheMayBeEmpty) {
  const AttentionCase c{.sequences = {{1, 20}, {3, 70}}};
  for (const auto& emptied : {std::vector{"block_table"}, {"k_cache", "v_cache"}}) {
    HostTensors inputs = c.inputs();
    for (const std::string name : emptied) {
      inputs[name].shape[name == "block_table" ? 1 : 0] = 0;
      inputs[name].bytes.clear();
    }
    for (const auto& [name, kernel] : every_plan(c.spec(), c.rows()))
      EXPECT_EQ(values_of(tools::run_kernel(kernel, inputs).at("out")), std::vector<double>(4 * 8 * 128))
          << name;
  }
}

TEST_P(AttentionHazards, A4ACachePastTwoToThe31) {
  constexpr std::int64_t kSkippedBlocks = (std::int64_t{1} << 31) / (16 * 2 * 128);
  for (const Sequences& sequences : {speculation(), mixed()}) {
    const AttentionCase c{.sequences = sequences, .scale_per = "token_head"};
    HostTensors inputs = c.inputs();
    const AttentionReference reference(c, inputs);
    DimValues dims = c.dims();
    edit(inputs["block_table"], [&](auto& table) {
      for (double& block : table) block += block >= 0 && block <= 1.0 * dims["blocks"] ? kSkippedBlocks : 0;
    });
    dims["blocks"] += kSkippedBlocks;
    for (const auto& [name, kernel] : every_plan(c.spec(), c.rows())) {
      const Resident resident(kernel, dims);
      resident.write(inputs);
      resident.launch();
      EXPECT_TRUE(reference.matches(resident.outputs())) << name;
    }
  }
}

// `cpu` has no graphs, and launches again.
TEST_P(AttentionHazards, A5OneCapturedLaunchServesAnyLengthsAndAnyMix) {
  const double longest = on_gpu() ? 3000 : 90;
  for (const double rows : {16, on_gpu() ? 400 : 40}) {
    const AttentionCase c{.sequences = Sequences(4, {static_cast<int>(rows / 4), static_cast<int>(longest)}),
                          .lse = true,
                          .poison = false};
    HostTensors inputs = c.inputs();
    for (const auto& [name, kernel] : every_plan(c.spec(), c.rows())) {
      const Resident resident(kernel, c.dims());
      Stream stream = new_stream(on_gpu());
      resident.write(inputs);
      resident.launch(stream);
      CUgraphExec replay = nullptr;
      if (on_gpu()) {
        CUgraph graph = nullptr;
        KJ_CUDA(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
        resident.launch(stream);
        KJ_CUDA(cuStreamEndCapture, stream, &graph);
        KJ_CUDA(cuGraphInstantiateWithFlags, &replay, graph, 0);
      }
      using List = std::vector<double>;
      for (const auto& [starts, lengths] : {std::pair<List, List>{{0, 1, 2, 3, 4}, {longest, 1, 64, 17}},
                                            {{0, rows, rows, rows, rows}, {rows, 0, 0, 0}},
                                            {{0, 1, rows - 4, rows - 1, rows}, {5, longest, longest - 1, 65}},
                                            {{0, 0, 0, 0, 0}, {0, 0, 0, 0}}}) {
        inputs["q_starts"] = tensor_of(i32, {5}, starts);
        inputs["seq_lens"] = tensor_of(i32, {4}, lengths);
        resident.write(inputs);
        on_gpu() ? KJ_CUDA(cuGraphLaunch, replay, stream) : resident.launch();
        EXPECT_TRUE(AttentionReference(c, inputs).matches(resident.outputs())) << name;
      }
    }
  }
}

// With q of zeros, a key too many or a sink counted twice changes the lse.
TEST_P(AttentionHazards, A6EachQueryHasItsOwnMaskAndASinkCountsOnce) {
  const Sequences sequences = {{4, on_gpu() ? 30'002 : 322}, {8, 68}, {3, 3}, {2, 129}};
  for (const int window : {0, 3, on_gpu() ? 9000 : 130}) {
    for (const double deviation : {0, 2}) {
      const AttentionCase c{.sequences = sequences,
                            .kv_heads = 1,
                            .window = window,
                            .sinks = true,
                            .lse = true,
                            .q_deviation = deviation,
                            .v_mean = 3};
      HostTensors inputs = c.inputs();
      inputs["sinks"] = tensor_of(f32, {4}, {11, 5, 0, -INFINITY});
      check(c, inputs);
    }
  }
}

TEST_P(AttentionHazards, A7TheKeysThatKvWriteHasJustStored) {
  const AttentionCase c{.sequences = speculation(), .cache_dtype = bf16};
  const HostTensors inputs = c.inputs();
  const AttentionReference reference(c, inputs);
  const Kernel write = runtime().get_kernel(
      R"({"op": "kv_write", "k": {"dtype": "bf16", "shape": ["M", 2, 128]}, "v": {"dtype": "bf16", "shape": ["M", 2, 128]}, )" +
      c.cache().cache_keys() + '}');
  const std::int64_t slots = c.cache().capacity();
  std::vector<double> all(slots);
  std::iota(all.begin(), all.end(), 0);
  const Resident source(write, {{"M", slots}, {"blocks", c.dims().at("blocks")}});
  source.write(
      {{"k", inputs.at("k_cache")}, {"v", inputs.at("v_cache")}, {"slots", tensor_of(i64, {slots}, all)}});

  for (const auto& [name, kernel] : every_plan(c.spec(), c.rows())) {
    const Resident resident(kernel, c.dims());
    Stream stream = new_stream(on_gpu());
    for (int round = 0; round < 3; ++round) {  // In the first, loading a kernel drains the stream.
      resident.write(inputs);
      for (const char* cache : {"k_cache", "v_cache"}) resident[cache].fill(0xff);
      write({{"k", {source["k"].data(), bf16, {slots, 2, 128}}},
             {"v", {source["v"].data(), bf16, {slots, 2, 128}}},
             {"slots", {source["slots"].data(), i64, {slots}}},
             {"k_cache", {resident["k_cache"].data(), bf16, inputs.at("k_cache").shape}},
             {"v_cache", {resident["v_cache"].data(), bf16, inputs.at("v_cache").shape}}},
            stream, {.max_sms = 1});
      resident.launch(stream);
      EXPECT_TRUE(reference.matches(resident.outputs())) << name;
    }
  }
}

constexpr const char* kLateCopy = R"(
extern "C" __global__ void late_copy(char* to, const char* from, unsigned long long bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
  for (const long long start = clock64(); clock64() - start < 2000000;) {}
  for (unsigned long long i = threadIdx.x; i < bytes; i += blockDim.x) to[i] = from[i];
})";

class AttentionOverlap : public AttentionFixture {};

// Another library's kernel lets its successor start, and only then writes one of the operands.
TEST_P(AttentionOverlap, A7NoOperandIsReadBeforeThePredecessorEnds) {
  const Target target = resolve_target(GetParam());
  const Nvrtc& nvrtc = Nvrtc::get(std::min(cuda::driver_version() / 1000, kNewestCuda));
  CUmodule module = nullptr;
  CUfunction late_copy = nullptr;
  KJ_CUDA(cuModuleLoadData, &module,
          nvrtc.compile({.target = target, .text = kLateCopy, .flags = flags_for(target)}).code.data());
  KJ_CUDA(cuModuleGetFunction, &late_copy, module, "late_copy");
  Stream stream = new_stream(true);

  for (const Sequences& sequences : {speculation(), mixed()}) {
    const AttentionCase c{.sequences = sequences, .sinks = true, .score = kAlibi};
    const HostTensors inputs = c.inputs();
    const AttentionReference reference(c, inputs);
    for (const auto& [plan, kernel] : every_plan(c.spec(), c.rows())) {
      const Resident resident(kernel, c.dims());
      resident.write(inputs);
      resident.launch(stream);
      ASSERT_TRUE(reference.matches(resident.outputs())) << plan;
      const HostTensors expected = resident.outputs();
      for (const auto& [name, tensor] : inputs) {
        const Buffer source(tensor.bytes.size(), true);
        source.write(0, tensor.bytes);
        resident[name].fill(0);
        void* pointers[] = {resident[name].data(), source.data()};
        unsigned long long bytes = source.size();
        void* parameters[] = {static_cast<void*>(&pointers[0]), static_cast<void*>(&pointers[1]), &bytes};
        KJ_CUDA(cuLaunchKernel, late_copy, 1, 1, 1, 1024, 1, 1, 0, stream, parameters, nullptr);
        resident.launch(stream);
        EXPECT_TRUE(resident.outputs() == expected) << name << ", " << plan;
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(On, AttentionOverlap, testing::Values("cuda"),
                         [](const auto& info) { return info.param; });

TEST_P(AttentionHazards, A8HeadsOnTheFastPath) {
  for (const DType cache_dtype : {e4m3, bf16}) {
    check_batches({.group = 8, .channels = 64, .cache_dtype = cache_dtype});
    check_batches({.kv_heads = 1, .channels = 256, .cache_dtype = cache_dtype, .page = 32});
    check_batches(
        {.kv_heads = 3, .group = 1, .channels = 192, .v_channels = 128, .cache_dtype = cache_dtype});
  }
}

TEST_P(AttentionHazards, A8OtherHeads) {
  check_batches({.channels = 80});
  const AttentionCase uneven{.sequences = {{1, 300}},
                             .has_starts = false,
                             .kv_heads = 1,
                             .group = 8,
                             .channels = 144,
                             .v_channels = 512,
                             .cache_dtype = bf16};
  check(uneven, uneven.inputs());
  check_batches({.kv_heads = 1, .group = 2, .channels = 512, .cache_dtype = bf16});
  check_batches({.kv_heads = 1, .group = 1, .channels = 2048, .v_channels = 1100});
  check_batches({.channels = 1, .v_channels = 3, .v_mean = 3});
}

TEST_P(AttentionHazards, A8Pages) {
  for (const int page : {1, 8, 24, 48, 128, 256}) check_batches({.kv_heads = 1, .page = page});
}

TEST_P(AttentionHazards, A8Groups) {
  check_batches({.kv_heads = 5, .group = 1});
  check_batches({.group = 7});
  check_batches({.group = 7, .cache_dtype = bf16});
  check_batches({.kv_heads = 1, .group = 16});
  check_batches({.kv_heads = 1, .group = 128, .channels = 64});
}

KJ_TEST_ON_EACH_TARGET(AttentionHazards);

}  // namespace
}  // namespace jit::test
