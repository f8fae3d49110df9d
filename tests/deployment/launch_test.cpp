#include <algorithm>
#include <cstring>
#include <set>

#include <fmt/format.h>

#include "compiler/plan/planner.hpp"
#include "runtime/launch/driver.hpp"
#include "runtime/loading/loader.hpp"
#include "runtime/loading/record.hpp"
#include "tests/deployment/fixture.hpp"
#include "tests/deployment/models.hpp"
#include "tests/support/targets.hpp"
#include "tools/kernjit/manifest/kernels.hpp"
#include "tools/kernjit/run/buffer.hpp"

namespace jit::test::deployment {
namespace {

using tools::Buffer;

// Zeroed memory for a kernel's operands, enough for any M up to `most_rows`.
class Operands {
 public:
  Operands(Kernel kernel, i64 most_rows)
      : kernel_(std::move(kernel)),
        on_gpu_(kernel_.target() != "cpu"),
        workspace_(kernel_.workspace_bytes(), on_gpu_) {
    for (const OperandInfo& info : at(most_rows))
      buffers_.try_emplace(info.name, info.bytes, on_gpu_).first->second.fill(0);
  }

  const Buffer& operator[](const std::string& name) const { return buffers_.at(name); }

  void launch(i64 rows, Stream stream = nullptr) const {
    const std::vector<OperandInfo> infos = at(rows);
    std::vector<Argument> arguments;
    arguments.reserve(infos.size());
    for (const OperandInfo& info : infos)
      arguments.push_back({info.name, {buffers_.at(info.name).data(), info.dtype, info.shape, info.strides}});
    kernel_.launch(arguments, stream, {.workspace = workspace_.data(), .workspace_bytes = workspace_.size()});
  }

 private:
  std::vector<OperandInfo> at(i64 rows) const {
    return kernel_.operands({{"M", rows}, {"P", 8}, {"blocks", 2}, {"sequences", 1}, {"columns", 1}});
  }

  Kernel kernel_;
  bool on_gpu_;
  Buffer workspace_;
  std::map<std::string, Buffer> buffers_;
};

// A manifest's spec as an engine has it: with no bounds.
std::string unbounded(const std::string& spec) { return spec.substr(0, spec.find(R"(,"dims")")) + "}"; }

class WarmedUp : public OnEachTarget {
 protected:
  // Both sides of each boundary between variants, and steps of an eighth.
  static std::set<i64> rows_to_try(const Spec& spec, i64 most) {
    std::set<i64> rows = {most};
    for (i64 count = 1; count < most; count += 1 + count / 8) rows.insert(count);
    for (const RowRange range : variants_of(spec, resolve_target(GetParam()))) {
      rows.insert({std::clamp<i64>(range.min, 1, most), std::min(range.max, most)});
    }
    return rows;
  }

  static void expect_no_later_work(const char* config, const tools::Serving& serving) {
    const std::vector<std::string> specs = tools::model_kernels(tools::Config::parse(config), serving).specs;
    const Program kernjit;
    write_file(kernjit / "model.json", manifest_text(specs));
    const Outcome built = kernjit({"precompile", "model.json", "--target", GetParam(), "--json"});
    ASSERT_EQ(built.status, 0) << built.err;

    Runtime runtime({.target = GetParam(), .cache_dir = kernjit / "cache", .no_compile = true});
    ASSERT_EQ(runtime.warmup(Manifest::read(kernjit / "model.json")).errors, std::vector<std::string>());
    // Every load takes a binary, and so counts as a hit or a miss.
    const size_t loads = runtime.counters().hits;
    EXPECT_EQ(static_cast<long>(loads), number(built, "compiled"));

    for (const std::string& spec : specs) {
      SCOPED_TRACE(spec);
      const i64 most = Node::parse(spec)["dims"]["M"].items(2, 2)[1].integer(1, kMaxElements);
      const Kernel kernel = runtime.get_kernel(unbounded(spec));
      const Operands operands(kernel, most);
      for (const i64 rows : rows_to_try(kernel.spec(), most)) ASSERT_NO_THROW(operands.launch(rows)) << rows;
      if (on_gpu()) {
        ASSERT_NO_THROW(KJ_CUDA(cuCtxSynchronize));
      }
    }
    EXPECT_EQ(runtime.counters().hits, loads);
    EXPECT_EQ(runtime.counters().misses, 0U);
  }
};
KJ_TEST_ON_EACH_TARGET(WarmedUp);

TEST_P(WarmedUp, C9_NoLaunchCompilesOrLoads) {
  if (on_gpu()) {
    expect_no_later_work(kLlama70b, {.ranks = 8, .recipe = "rowwise"});
    expect_no_later_work(kDeepSeekV3, {.ranks = 8});
  } else {
    expect_no_later_work(kToy, {.max_tokens = 100, .recipe = "rowwise"});
  }
}

constexpr i64 kRows = 2048, kN = 2048, kK = 512;

std::string gemm_spec(std::string_view rows = "M", std::string_view more = "") {
  return fmt::format(R"({{"op": "gemm", "a": {{"dtype": "e4m3", "shape": ["{}", {}]}},
      "b": {{"dtype": "e4m3", "shape": [{}, {}]}}, "a_scale": {{"block": "row"}}, "b_scale": {{"block": "row"}},
      "out": {{"dtype": "f32"}}{}}})",
                     rows, kK, kN, kK, more);
}

TEST_F(Deployment, C9_EveryRowCountHasItsKeyForSm90a) {
  write_file(kernjit / "gemm.json", gemm_spec("M", R"(, "dims": {"M": [1, 300]})"));
  ASSERT_EQ(precompile("gemm.json").status, 0);
  const std::string listing = kernjit({"cache", "list"}).out;
  const Loader loader({.target = "sm_90a"});
  for (int rows = 1; rows <= 300; ++rows) {
    const Spec spec = Spec::parse(gemm_spec("T", fmt::format(R"(, "dims": {{"T": [{0}, {0}]}})", rows)));
    ASSERT_TRUE(has(listing, loader.variant(spec, variants_of(spec, Target::sm_90a).at(0)).key)) << rows;
  }
}

TEST(ContextsGemm, NeedsMoreSharedMemoryThanAKernelGetsUnasked) {
  const Spec spec = Spec::parse(gemm_spec("M", fmt::format(R"(, "dims": {{"M": [{0}, {0}]}})", kRows)));
  const Plan plan = plan_for(spec, Target::sm_90a, variants_of(spec, Target::sm_90a).at(0));
  EXPECT_GT(plan.launches.at(0).shared_bytes, 48 << 10);
}

// A GEMM of ones, in the current context. Each element of its result is K times a's scale.
class Ones : public Operands {
 public:
  explicit Ones(const Kernel& kernel) : Operands(kernel, kRows) {
    for (const char* name : {"a", "b"}) (*this)[name].fill(0x38);
    for (const char* name : {"a_scale", "b_scale"}) set(name, 1);
  }

  void set(const std::string& name, float value) const {
    const std::vector<float> values((*this)[name].size() / sizeof value, value);
    (*this)[name].write(0, {reinterpret_cast<const char*>(values.data()), (*this)[name].size()});
  }

  // Waits for the device.
  i64 count(float value) const {
    const std::string bytes = (*this)["out"].read(0, (*this)["out"].size());
    std::vector<float> values(bytes.size() / sizeof value);
    std::memcpy(values.data(), bytes.data(), bytes.size());
    return std::ranges::count(values, value);
  }
};

class GpuContexts : public testing::Test {
 protected:
  void SetUp() override {
    if (const std::string reason = why_unavailable("cuda"); !reason.empty()) GTEST_SKIP() << reason;
    primary_ = cuda::current_context();
    KJ_CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  }

  // Whatever failed, the next test finds the context as this one did.
  void TearDown() override {
    if (primary_ == nullptr) return;
    leave();
    for (CUcontext context : made_) KJ_CUDA(cuCtxDestroy, context);
    KJ_CUDA(cuStreamDestroy, stream);
  }

  // In the strictest mode, where a forbidden call spoils the capture.
  template <class Body>
  std::shared_ptr<CUgraphExec_st> capture(const Body& body) const {
    KJ_CUDA(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
    EXPECT_NO_THROW(body());
    CUgraph graph = nullptr;
    KJ_CUDA(cuStreamEndCapture, stream, &graph);
    CUgraphExec ready = nullptr;
    KJ_CUDA(cuGraphInstantiateWithFlags, &ready, graph, 0);
    KJ_CUDA(cuGraphDestroy, graph);
    return {ready, KJ_DRIVER(cuGraphExecDestroy)};
  }

  void enter_new_context(CUdevice device) {
    CUcontext context = nullptr;
#if CUDA_VERSION >= 13000
    CUctxCreateParams plain{};
    KJ_CUDA(cuCtxCreate, &context, &plain, 0, device);
#else
    KJ_CUDA(cuCtxCreate, &context, 0, device);
#endif
    made_.push_back(context);
    KJ_CUDA(cuCtxPopCurrent, &context);  // Keeps the thread's stack one deep.
    KJ_CUDA(cuCtxSetCurrent, context);
  }

  void leave() const { KJ_CUDA(cuCtxSetCurrent, primary_); }

  static i64 right_elements(const Kernel& gemm) {
    const Ones ones(gemm);
    ones.launch(kRows);
    return ones.count(kK);
  }

  CUstream stream = nullptr;

 private:
  CUcontext primary_ = nullptr;
  std::vector<CUcontext> made_;
};

TEST_F(GpuContexts, C10_AFirstUseInsideCaptureReplays) {
  Runtime runtime{Options()};
  const Ones ones(runtime.get_kernel(gemm_spec()));
  ASSERT_EQ(runtime.counters().compiles, 0U);
  const auto graph = capture([&] { ones.launch(kRows, stream); });
  EXPECT_EQ(runtime.counters().compiles, 1U);
  EXPECT_EQ(ones.count(0), kRows * kN);
  for (const float scale : {1.0F, 3.0F}) {
    ones.set("a_scale", scale);
    KJ_CUDA(cuGraphLaunch, graph.get(), stream);
    EXPECT_EQ(ones.count(scale * kK), kRows * kN);
  }
}

TEST_F(GpuContexts, C10_AMissInsideCaptureLeavesItUsable) {
  const Scratch cache;
  const Manifest large =
      Manifest::parse(gemm_spec("M", fmt::format(R"(, "dims": {{"M": [{0}, {0}]}})", kRows)));
  ASSERT_EQ(Runtime({.cache_dir = cache.path()}).precompile(large).compiled, 1U);
  const Ones ones(Runtime({.cache_dir = cache.path(), .no_compile = true}).get_kernel(gemm_spec()));
  std::string message;
  const auto graph = capture([&] {
    try {
      ones.launch(1, stream);
    } catch (const Error& error) {
      message = error.what();
    }
    ones.launch(kRows, stream);
  });
  EXPECT_TRUE(has(message, "KERNJIT_NO_COMPILE"));
  KJ_CUDA(cuGraphLaunch, graph.get(), stream);
  EXPECT_EQ(ones.count(kK), kRows * kN);
}

TEST_F(GpuContexts, C11_OneHandleServesContextsOlderAndNewerThanItsLoad) {
  Runtime runtime{Options()};
  const Kernel gemm = runtime.get_kernel(gemm_spec());
  const CUdevice device = cuda::current_device();
  enter_new_context(device);
  EXPECT_EQ(right_elements(gemm), kRows * kN) << "in the context that loaded it";
  leave();
  EXPECT_EQ(right_elements(gemm), kRows * kN) << "in an older context";
  enter_new_context(device);
  EXPECT_EQ(right_elements(gemm), kRows * kN) << "in a newer context";
  EXPECT_EQ(runtime.counters().compiles, 1U);
}

TEST_F(GpuContexts, C11_OneHandleServesTwoDevices) {
  CUdevice second = 0;
  if (KJ_DRIVER(cuDeviceGet)(&second, 1) != CUDA_SUCCESS ||
      cuda::target_of(second) != resolve_target("cuda")) {
    GTEST_SKIP() << "there is no second GPU of the same kind";
  }
  const Kernel gemm = Runtime(Options()).get_kernel(gemm_spec());
  EXPECT_EQ(right_elements(gemm), kRows * kN);
  enter_new_context(second);
  EXPECT_EQ(right_elements(gemm), kRows * kN);
}

}  // namespace
}  // namespace jit::test::deployment
