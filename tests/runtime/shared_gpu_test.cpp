#include <regex>

#include <gtest/gtest.h>

#include "compiler/backend/backends.hpp"
#include "compiler/plan/planner.hpp"
#include "runtime/launch/context.hpp"
#include "runtime/launch/driver.hpp"
#include "runtime/launch/module.hpp"
#include "runtime/loading/loader.hpp"
#include "tests/support/targets.hpp"
#include "tools/kernjit/bench/holder.hpp"
#include "tools/kernjit/bench/workload.hpp"

// GEMMs on a GPU that is not all theirs.
namespace jit::test {
namespace {

constexpr std::string_view kLayer = R"({"op": "gemm", "a": {"dtype": "e4m3", "shape": ["M", 8192]},
  "b": {"dtype": "e4m3", "shape": [1280, 8192]}, "a_scale": {"block": "row"}, "b_scale": {"block": "row"},
  "out": {"dtype": "bf16"}, "fast_accum": true})";
constexpr i64 kManyTiles = 9000;  // Rows.

class SharedGpu : public testing::Test {
 protected:
  void SetUp() override {
    if (const std::string reason = why_unavailable("cuda"); !reason.empty()) GTEST_SKIP() << reason;
    kernel_ = get_kernel(kLayer);
    gpu_.emplace();
  }

  static int all_sms() {
    return cuda::attribute(cuda::current_device(), CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  }

  // Of all sets, which it then clears.
  std::string take_output(const tools::Workload& workload) {
    KJ_CUDA(cuCtxSynchronize);
    const tools::Buffer& out = workload.buffer("out");
    std::string bytes = out.read(0, out.size());
    out.fill(0);
    KJ_CUDA(cuCtxSynchronize);
    return bytes;
  }

  void launch(const tools::Workload& workload, Stream stream, size_t set = 0) {
    kernel_->launch(workload.arguments(set), stream);
  }

  // What the first `sets` give on a free GPU.
  std::string output_alone(const tools::Workload& workload, size_t sets = 1) {
    take_output(workload);
    for (size_t set = 0; set < sets; ++set) launch(workload, gpu_->stream(), set);
    return take_output(workload);
  }

  std::optional<Kernel> kernel_;
  std::optional<tools::Gpu> gpu_;
};

TEST_F(SharedGpu, NoPlanWaitsForWhoeverHoldsHalfOfTheSms) {
  for (const RowRange rows : Loader({}).distinct_ranges(kernel_->spec())) {
    const tools::Workload workload(*gpu_, kernel_->spec(), {{"M", rows.typical()}});
    const std::string want = output_alone(workload);
    {
      const tools::Holder holder(*gpu_, all_sms() / 2);
      for (int i = 0; i < 3; ++i) launch(workload, gpu_->stream());
      gpu_->synchronize();
      EXPECT_FALSE(holder.gave_up()) << rows.typical() << " rows";
    }
    EXPECT_TRUE(take_output(workload) == want) << rows.typical() << " rows";
  }
}

// Each needs a counter of its own to deal out its tiles.
TEST_F(SharedGpu, StreamsAndGraphsRunAtOnce) {
  const tools::Workload workload(*gpu_, kernel_->spec(), {{"M", kManyTiles}});
  const std::string want = output_alone(workload, 2);
  const tools::Gpu other;
  const LaunchOptions side_by_side{.max_sms = all_sms() / 3};
  const auto run = [&](Stream stream, size_t set) {
    kernel_->launch(workload.arguments(set), stream, side_by_side);
  };
  CUgraph captured = nullptr;
  CUgraphExec graph = nullptr;
  KJ_CUDA(cuStreamBeginCapture, gpu_->stream(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  run(gpu_->stream(), 1);
  KJ_CUDA(cuStreamEndCapture, gpu_->stream(), &captured);
  KJ_CUDA(cuGraphInstantiateWithFlags, &graph, captured, 0);
  for (int round = 0; round < 8; ++round) {
    run(gpu_->stream(), 0);
    if (round % 2 == 0) {
      run(other.stream(), 1);
    } else {
      KJ_CUDA(cuGraphLaunch, graph, other.stream());
    }
    EXPECT_TRUE(take_output(workload) == want) << round;
  }
}

// K17. They have the same arguments. With a table of one pair, their counters also collide.
TEST_F(SharedGpu, CopiesOfAGraphRunAtOnce) {
  const Spec& spec = kernel_->spec();
  const tools::Workload workload(*gpu_, spec, {{"M", kManyTiles}});
  const std::string want = output_alone(workload);
  const tools::Gpu other;
  const LaunchOptions side_by_side{.max_sms = all_sms() / 3};
  const std::vector<Argument> arguments = workload.arguments(0);
  const Binding binding(spec.parsed(), workload.workspace_layout(), arguments, side_by_side);
  const Target target = cuda::target_of(cuda::current_device());
  const Plan plan = plan_for(spec, target, {kManyTiles, kManyTiles});
  for (const char* pairs : {"$&", "kCounterPairs = 1"}) {
    Source source = emit(spec, plan, target);
    source.text = std::regex_replace(source.text, std::regex("kCounterPairs = \\d+"), pairs);
    const auto module = load_cuda_module(plan, source, Nvrtc::get().compile(source).code);
    CUgraph graphs[2] = {};
    KJ_CUDA(cuStreamBeginCapture, gpu_->stream(), CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
    module->launch(binding, gpu_->stream(), side_by_side);
    KJ_CUDA(cuStreamEndCapture, gpu_->stream(), &graphs[0]);
    KJ_CUDA(cuGraphClone, &graphs[1], graphs[0]);
    CUgraphExec copies[3] = {};
    for (int i = 0; i < 3; ++i) KJ_CUDA(cuGraphInstantiateWithFlags, &copies[i], graphs[i / 2], 0);
    for (int round = 0; round < 20; ++round) {
      KJ_CUDA(cuGraphLaunch, copies[0], gpu_->stream());
      KJ_CUDA(cuGraphLaunch, copies[1 + round % 2], other.stream());
      EXPECT_TRUE(take_output(workload) == want) << round;
      KJ_CUDA(cuGraphLaunch, copies[round % 3], gpu_->stream());
      EXPECT_TRUE(take_output(workload) == want) << "alone, after round " << round;
    }
  }
}

// K17. The kernel between them lets the second start, and ends, while the first still runs.
TEST_F(SharedGpu, GemmsRoundAKernelThatNeverWaits) {
  const tools::Workload workload(*gpu_, kernel_->spec(), {{"M", kManyTiles}});
  const std::string want = output_alone(workload, 2);
  CUlaunchAttribute overlap{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  overlap.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{1, 1, 1, 32, 1, 1, 0, gpu_->stream(), &overlap, 1};
  for (int round = 0; round < 20; ++round) {
    for (const size_t set : {0, 1}) {
      kernel_->launch(workload.arguments(set), gpu_->stream(), {.max_sms = all_sms() / 3});
      KJ_CUDA(cuLaunchKernelEx, &config, gpu_->function("nothing"), nullptr, nullptr);
    }
    EXPECT_TRUE(take_output(workload) == want) << round;
  }
}

TEST_F(SharedGpu, AGreenContextGetsAGridOfItsSize) {
  CUdevResource all{};
  CUdevResource part{};
  unsigned parts = 1;
  CUdevResourceDesc description = nullptr;
  CUgreenCtx green = nullptr;
  CUstream stream = nullptr;
  KJ_CUDA(cuDeviceGetDevResource, cuda::current_device(), &all, CU_DEV_RESOURCE_TYPE_SM);
  KJ_CUDA(cuDevSmResourceSplitByCount, &part, &parts, &all, nullptr, 0, 32);
  KJ_CUDA(cuDevResourceGenerateDesc, &description, &part, 1);
  KJ_CUDA(cuGreenCtxCreate, &green, description, cuda::current_device(), CU_GREEN_CTX_DEFAULT_STREAM);
  KJ_CUDA(cuGreenCtxStreamCreate, &stream, green, CU_STREAM_NON_BLOCKING, 0);
  EXPECT_EQ(cuda::Context::of(stream).sms(), part.sm.smCount);
  EXPECT_EQ(cuda::Context::of(gpu_->stream()).sms(), all_sms());

  for (const i64 rows : {i64{3}, i64{300}, kManyTiles}) {
    const tools::Workload workload(*gpu_, kernel_->spec(), {{"M", rows}});
    const std::string want = output_alone(workload);
    launch(workload, stream);
    KJ_CUDA(cuStreamSynchronize, stream);
    EXPECT_TRUE(take_output(workload) == want) << rows << " rows";
  }
}

}  // namespace
}  // namespace jit::test
