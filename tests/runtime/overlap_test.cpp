#include <algorithm>
#include <numeric>

#include "compiler/backend/backends.hpp"
#include "compiler/plan/planner.hpp"
#include "runtime/launch/driver.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/targets.hpp"
#include "tests/support/tensors.hpp"
#include "tools/kernjit/run/buffer.hpp"

// kernjit's kernels between those of another library that uses programmatic dependent launch.
namespace jit::test {
namespace {

using tools::Buffer;

const std::vector<std::string> kNeverSignal = {
    R"({"op": "kv_write", "k": {"dtype": "bf16", "shape": [2048, 4, 64]}, "slots": {"dtype": "i64"},
        "k_cache": {"dtype": "e4m3", "shape": [128, 16, 4, 64]}})",
    R"({"op": "kv_gather", "k": {"dtype": "bf16", "shape": [2048, 4, 64]}, "slots": {"dtype": "i64"},
        "k_cache": {"dtype": "e4m3", "shape": [128, 16, 4, 64]}})",
    R"({"op": "dequantize", "q": {"dtype": "e4m3", "shape": [2048, 256]}, "scale": {"block": "row"},
        "out": {"dtype": "bf16"}})",
    R"({"op": "clear_rows", "x": {"dtype": "bf16", "shape": [2048, 256]}, "row_counts": {"dtype": "i32"}})",
    R"({"op": "delayed_update", "history": {"dtype": "f32", "shape": [256, 16]}})",
    R"({"op": "amax", "x": {"dtype": "bf16", "shape": [2048, 256]}})"};

const std::vector<std::string> kSignal = {
    R"({"op": "quantize", "x": {"dtype": "bf16", "shape": [2048, 1024]}, "recipe": "fbgemm_row"})",
    R"({"op": "quantize", "x": {"dtype": "bf16", "shape": [2048, 1024]}, "recipe": "te_current"})",
    R"({"op": "gemm", "a": {"dtype": "e4m3", "shape": [2048, 512]}, "b": {"dtype": "e4m3", "shape": [1024, 512]},
        "a_scale": {"block": "row"}, "b_scale": {"block": "row"}, "out": {"dtype": "bf16"}})",
    R"({"op": "gemm", "a": {"dtype": "e4m3", "shape": [16, 512]}, "b": {"dtype": "e4m3", "shape": [4096, 512]},
        "a_scale": {"block": "row"}, "b_scale": {"block": "row"}, "out": {"dtype": "bf16"},
        "constant_weights": true})"};

// It compiles only if no code path of the plan's last launch reaches the signal.
void compile_with_a_broken_signal(const std::string& json) {
  const Spec spec = Spec::parse(json);
  constexpr Target kTarget = Target::sm_90a;
  Plan plan = plan_for(spec, kTarget, variants_of(spec, kTarget).at(0));
  plan.launches = {plan.launches.back()};
  Source source = emit(spec, plan, kTarget);
  SourceFile& grid = *std::ranges::find(source.headers, "base/cuda/grid.cuh", &SourceFile::path);
  std::string text(grid.text);
  constexpr std::string_view kInstruction = "griddepcontrol.launch_dependents";
  grid.text = text.replace(text.find(kInstruction), kInstruction.size(), "no_such_instruction");
  Nvrtc::get().compile(source);
}

TEST(Overlap, KernelsThatWriteStateHoldNoSignal) {
  for (const std::string& json : kNeverSignal) EXPECT_NO_THROW(compile_with_a_broken_signal(json)) << json;
  EXPECT_TRUE(refuses<Error>([] { compile_with_a_broken_signal(kSignal[0]); }, "no_such_instruction"));
}

constexpr const char* kForeignKernels = R"(
extern "C" __global__ void slow_writer(unsigned* to, const unsigned*, unsigned long long) {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
  for (const long long start = clock64(); clock64() - start < 10000000;) {}
  *to = 1;
}

extern "C" __global__ void early_reader(unsigned* to, const volatile unsigned* from, unsigned long long words) {
  for (unsigned long long i = blockIdx.x * blockDim.x + threadIdx.x; i < words; i += gridDim.x * blockDim.x)
    to[i] = from[i];
  asm volatile("griddepcontrol.wait;" ::: "memory");
})";

Source foreign_source(Target target) {
  return {.target = target, .text = kForeignKernels, .flags = flags_for(target)};
}

TEST(Overlap, TheForeignKernelsAndTheSpecsAreValid) {
  EXPECT_TRUE(Nvrtc::get().compile(foreign_source(Target::sm_90a)).code.starts_with("\177ELF"));
  for (const std::string& json : kSignal) EXPECT_NO_THROW(Spec::parse(json)) << json;
}

class GpuOverlap : public testing::Test {
 protected:
  static constexpr unsigned char kOld = 0x11;

  void SetUp() override {
    if (const std::string reason = why_unavailable("cuda"); !reason.empty()) GTEST_SKIP() << reason;
    const Target target = cuda::target_of(cuda::current_device());
    if (!has_dependent_launch(target)) GTEST_SKIP() << "this GPU has no programmatic dependent launch";
    const Nvrtc& nvrtc = Nvrtc::get(std::min(cuda::driver_version() / 1000, kNewestCuda));
    CUmodule module = nullptr;
    KJ_CUDA(cuModuleLoadData, &module, nvrtc.compile(foreign_source(target)).code.data());
    KJ_CUDA(cuModuleGetFunction, &writer_, module, "slow_writer");
    KJ_CUDA(cuModuleGetFunction, &reader_, module, "early_reader");
    KJ_CUDA(cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING);
  }

  // Runs the writer, which sets `flag`, then `between`, then the reader. Says whether the reader saw
  // `watched` as it is at the end.
  bool reader_is_current(const Buffer& flag, const std::function<void()>& between,
                         const Buffer& watched) const {
    const Buffer seen(watched.size(), true);
    watched.fill(kOld);
    launch(writer_, 1, flag, flag);
    between();
    launch(reader_, 32, seen, watched);
    const std::string last = watched.read(0, watched.size());
    EXPECT_NE(last.find_first_not_of(static_cast<char>(kOld)), std::string::npos) << "nothing was written";
    return seen.read(0, seen.size()) == last;
  }

  enum class Watch : std::uint8_t { outputs, flag };

  void expect_current(const std::string& json, bool overlap, Watch watch) const {
    SCOPED_TRACE(json);
    const Kernel kernel = Runtime(Options{.target = "cuda"}).get_kernel(json);
    const std::vector<OperandInfo> operands = kernel.operands();
    std::vector<Buffer> buffers;
    std::vector<Argument> arguments;
    for (const OperandInfo& operand : operands) {
      const Buffer& buffer = buffers.emplace_back(operand.bytes, true);
      buffer.fill(operand.name == "row_counts" ? 0 : 0x3c);  // An ordinary number in every float format.
      if (operand.name == "slots") {
        std::vector<double> slots(operand.shape[0]);
        std::iota(slots.begin(), slots.end(), 0);
        buffer.write(0, tensor_of(operand.dtype, operand.shape, slots).bytes);
      }
      arguments.push_back({operand.name, {buffer.data(), operand.dtype, operand.shape, operand.strides}});
    }
    const Buffer workspace(kernel.workspace_bytes(), true);
    const Buffer flag(4, true);
    // On one SM the kernel lasts long enough for an early reader to overtake it.
    const auto run = [&] {
      kernel.launch(arguments, stream_, {workspace.data(), workspace.size(), 1, overlap});
    };
    run();  // Loading a kernel would drain the stream.
    KJ_CUDA(cuStreamSynchronize, stream_);

    if (watch == Watch::flag) {
      EXPECT_TRUE(reader_is_current(flag, run, flag));
      return;
    }
    for (size_t i = 0; i < operands.size(); ++i) {
      if (operands[i].access == Access::read) continue;
      EXPECT_TRUE(reader_is_current(flag, run, buffers[i])) << operands[i].name;
    }
  }

 private:
  void launch(CUfunction function, unsigned blocks, const Buffer& to, const Buffer& from) const {
    CUlaunchAttribute attribute{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
    attribute.value.programmaticStreamSerializationAllowed = 1;
    const CUlaunchConfig config{blocks, 1, 1, 256, 1, 1, 0, stream_, &attribute, 1};
    void* pointers[] = {to.data(), from.data()};
    unsigned long long words = from.size() / 4;
    void* parameters[] = {static_cast<void*>(&pointers[0]), static_cast<void*>(&pointers[1]), &words};
    KJ_CUDA(cuLaunchKernelEx, &config, function, parameters, nullptr);
  }

  CUfunction writer_ = nullptr, reader_ = nullptr;
  CUstream stream_ = nullptr;
};

// Or the tests below could not fail. CUDA only permits the overlap, so this takes several tries.
TEST_F(GpuOverlap, TheReaderOvertakesAKernelThatSignalsEarly) {
  const Buffer flag(4, true);
  bool current = true;
  for (int attempt = 0; current && attempt < 100; ++attempt) current = reader_is_current(flag, [] {}, flag);
  EXPECT_FALSE(current);
}

TEST_F(GpuOverlap, StateIsWrittenBeforeTheSuccessorStarts) {
  for (const std::string& json : kNeverSignal) expect_current(json, true, Watch::outputs);
}

TEST_F(GpuOverlap, WithOverlapOffNothingSignals) {
  for (const std::string& json : kSignal) expect_current(json, false, Watch::outputs);
}

TEST_F(GpuOverlap, TheSuccessorNeverRunsBesideTheKernelTwoBack) {
  for (const auto& specs : {kNeverSignal, kSignal}) {
    for (const std::string& json : specs) expect_current(json, true, Watch::flag);
  }
}

}  // namespace
}  // namespace jit::test
