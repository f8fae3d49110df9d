#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "compiler/backend/backends.hpp"
#include "runtime/launch/driver.hpp"
#include "runtime/launch/module.hpp"
#include "tests/random/planned.hpp"
#include "tests/support/targets.hpp"
#include "tools/kernjit/bench/gpu.hpp"

// The race hunt: every launch of a kernel must give the bits of the first.
namespace jit::test {
namespace {

using draw::chance;
using draw::one_of;

constexpr int kLaunches = 1000;

// Counts a launch's output as differing if any word does, and puts back what it held before.
constexpr std::string_view kCompare = R"(
extern "C" __global__ void compare(uint4* out, const uint4* first, const uint4* before, long long count, int* differs) {
  const long long i = blockIdx.x * 256LL + threadIdx.x;
  if (i >= count) return;
  const uint4 a = out[i], b = first[i];
  if (a.x != b.x || a.y != b.y || a.z != b.z || a.w != b.w) *differs = 1;
  out[i] = before[i];
})";

CUfunction compare_function() {
  const Target target = cuda::target_of(cuda::current_device());
  const Binary binary = Nvrtc::get().compile({.text = std::string(kCompare), .flags = flags_for(target)});
  CUmodule module = nullptr;
  CUfunction function = nullptr;
  KJ_CUDA(cuModuleLoadData, &module, binary.code.data());
  KJ_CUDA(cuModuleGetFunction, &function, module, "compare");
  return function;
}

// An output's memory, widened to whole vectors, with two copies of it.
struct Watched {
  CUdeviceptr start;
  i64 vectors;
  tools::Buffer before, first;

  Watched(const void* data, size_t bytes)
      : start(reinterpret_cast<CUdeviceptr>(data) / 16 * 16),
        vectors(ceil_div(static_cast<i64>(reinterpret_cast<CUdeviceptr>(data) + bytes - start), 16)),
        before(16 * vectors, true),
        first(16 * vectors, true) {}

  void copy_to(const tools::Buffer& copy, Stream stream) const {
    KJ_CUDA(cuMemcpyDtoDAsync, reinterpret_cast<CUdeviceptr>(copy.data()), start, copy.size(), stream);
  }

  void compare_and_restore(void* differs, Stream stream) {
    static CUfunction function = compare_function();
    void* copies[] = {first.data(), before.data()};
    void* parameters[] = {&start, static_cast<void*>(&copies[0]), static_cast<void*>(&copies[1]), &vectors,
                          static_cast<void*>(&differs)};
    KJ_CUDA(cuLaunchKernel, function, ceil_div(vectors, 256), 1, 1, 256, 1, 1, 0, stream, parameters,
            nullptr);
  }
};

// In place of FP8 in blocks of 128: each main loop that reads weights or scales of another kind.
void draw_other_formats(nlohmann::json& spec, i64 n, i64 k) {
  const std::string format = one_of({"int4", "mxfp4", "nvfp4", "e8m0", "f32", "plain"});
  if (format == "nvfp4" || format == "plain" || chance(50)) {
    spec["a"]["dtype"] = one_of({"bf16", "f16"});
    spec.erase("a_scale");
  } else {
    spec["a_scale"]["block"][1] = one_of({32, 128});
    if (format == "mxfp4" && chance(70)) spec["a_scale"] = {{"block", "row"}}, spec["fast_accum"] = true;
  }
  spec.erase("b_scale");
  if (format == "plain") {
    spec["b"]["dtype"] = spec["a"]["dtype"];
  } else if (format == "e8m0" || format == "f32") {
    spec["b_scale"] = {{"block", {one_of({1, 32}), 32}}, {"dtype", format == "f32" ? "f32" : "u8"}};
  } else {
    spec.erase("b");
    spec["b_packing"] = {{"format", format}, {"version", 1}, {"shape", {n, k}}};
    if (format == "int4") spec["b_packing"].update({{"scale_dtype", "f16"}, {"group", one_of({32, 128})}});
  }
}

// Too large for a reference: each block goes round its ring several times, with few steps in a tile, and
// loads in the epilogue that hold up the next tile's. Its data is made on the GPU, and no two scales are
// equal.
Sample draw_busy_gemm() {
  using nlohmann::json;
  const i64 m = draw::between(3000, 4500), n = 128 * draw::between(24, 36),
            k = 128 * one_of({1, 1, 1, 1, 2, 3, 3, 5});
  const auto matrix = [&](const char* dtype) {
    return json{{"dtype", dtype}, {"shape", {m, n}}, {"strides", {n + one_of({0, 0, 3, 8, 2}), 1}}};
  };
  const json by_token = {{"block", {1, 128}}, {"layout", one_of({"gemm", "plain"})}};
  json spec = {{"op", "gemm"},
               {"a", {{"dtype", "e4m3"}, {"shape", {m, k}}}},
               {"b", {{"dtype", "e4m3"}, {"shape", {n, k}}}},
               {"a_scale", by_token},
               {"b_scale", chance(50) ? by_token : json{{"block", {128, 128}}}},
               {"out", matrix(one_of({"bf16", "bf16", "f32"}))},
               {"accumulate", chance(50)}};
  if (chance(15)) {
    spec["a_scale"] = spec["b_scale"] = {{"block", "row"}};
    spec["fast_accum"] = chance(50);
  } else if (chance(55)) {
    draw_other_formats(spec, n, k);
    if (chance(30)) {
      for (const char* key : {"out", "accumulate"}) spec.erase(key);
      spec.update({{"activation", "swiglu"}, {"recipe", "vllm_group"}});
      return {spec.dump()};
    }
  }
  if (chance(30)) spec["bias"] = {{"dtype", "bf16"}};
  if (spec["accumulate"] == false || chance(30)) {
    std::string epilogue = "y";
    for (i64 count = draw::between(1, 3); count > 0; --count) {
      epilogue += fmt::format(" + r{}", count);
      spec["inputs"][fmt::format("r{}", count)] = matrix(one_of({"bf16", "bf16", "f32"}));
    }
    spec["epilogue"] = epilogue;
  }
  return {spec.dump()};
}

class Races : public testing::Test {
 protected:
  void SetUp() override {
    if (const std::string reason = why_unavailable("cuda"); !reason.empty()) GTEST_SKIP() << reason;
    gpu_.emplace();
    target_ = cuda::target_of(cuda::current_device());
  }

  std::unique_ptr<Module> build(const Planned& planned, bool with_delays) const {
    Source source = emit(planned.spec, planned.plan, target_);
    if (with_delays) source.flags.emplace_back("-DKJ_DELAYS");
    return load_cuda_module(planned.plan, source, Nvrtc::get().compile(source).code);
  }

  void hunt_in_noise(const Planned& planned) {
    const std::vector<OperandInfo> operands = planned.spec.operands();
    std::vector<tools::Buffer> buffers;
    std::vector<Argument> arguments;
    for (const OperandInfo& operand : operands) {
      const tools::Buffer& buffer = buffers.emplace_back(operand.bytes + 16, true);
      if (operand.dtype != DType::u8 || planned.sample.spec.find("int4") != std::string::npos) {
        // Packed weights then have random codes, and finite scales.
        gpu_->fill(buffer, operand.dtype == DType::u8 ? DType::f16 : operand.dtype, 0, 1);
      } else {
        // Bytes from 121 to 126 are finite as e4m3 and as exponents, and the rare 121 does not fold.
        gpu_->fill(buffer, DType::e4m3, 384, 24);
      }
      arguments.push_back({operand.name, {buffer.data(), operand.dtype, operand.shape, operand.strides}});
    }
    hunt(planned, arguments, 0);
  }

  void hunt(const Planned& planned, std::span<const Argument> arguments, int max_sms) {
    const bool with_delays = chance(30);
    draw::note(fmt::format("launch: max_sms {}{}", max_sms, with_delays ? ", with delays" : ""));
    const Spec::Parsed& parsed = planned.spec.parsed();
    const Workspace layout = parsed.op->workspace(target_);
    const tools::Buffer workspace(layout.bytes(dim_values(parsed.dims, planned.sample.dims)), true);
    const LaunchOptions options{workspace.data(), workspace.size(), max_sms};
    const Binding binding(parsed, layout, arguments, options);
    std::vector<Watched> outputs;
    for (size_t i = 0; const OperandInfo& operand : planned.spec.operands(planned.sample.dims)) {
      if (operand.access != Access::read && operand.bytes != 0)
        outputs.emplace_back(binding.data(i), operand.bytes);
      ++i;
    }
    const tools::Buffer differs(sizeof(int) * kLaunches, true);
    differs.fill(0);
    KJ_CUDA(cuCtxSynchronize);

    Stream stream = gpu_->stream();
    for (const Watched& output : outputs) output.copy_to(output.before, stream);
    std::unique_ptr<Module> module = build(planned, false);
    module->launch(binding, stream, options);
    for (Watched& output : outputs) {
      output.copy_to(output.first, stream);
      output.compare_and_restore(differs.data(), stream);
    }
    if (with_delays) module = build(planned, true);
    for (int launch = 0; launch < kLaunches; ++launch) {
      module->launch(binding, stream, options);
      for (Watched& output : outputs)
        output.compare_and_restore(differs.data() + sizeof(int) * launch, stream);
    }
    gpu_->synchronize();
    EXPECT_EQ(std::ranges::count(differs.read(0, differs.size()), 1), 0) << "launches differ from the first";
  }

  std::optional<tools::Gpu> gpu_;
  Target target_{};
};

TEST_F(Races, EveryLaunchGivesTheSameBits) {
  draw::for_each_seed(8, 0, [&] {
    const bool busy = target_ == Target::sm_90a && chance(20);
    const Planned planned(target_, busy ? draw_busy_gemm() : draw_for(target_), 60);
    draw::note(fmt::format("families: {}", fmt::join(planned.families(), " ")));
    if (busy) {
      hunt_in_noise(planned);
    } else {
      hunt(planned, PlacedSample(planned, 16, true).arguments, one_of({0, 0, 3, 7, 20}));
    }
    draw::note("ended");
  });
}

// So that the hunt itself is known to work where there is no GPU to run it.
TEST(RaceHunt, ItsSpecsCompileWithDelays) {
  draw::for_each_seed(6, 0, [&] {
    const Planned planned(Target::sm_90a, draw_busy_gemm());
    Source source = emit(planned.spec, planned.plan, Target::sm_90a);
    const std::string plain = Nvrtc::get().compile(source).code;
    source.flags.emplace_back("-DKJ_DELAYS");
    EXPECT_GT(Nvrtc::get().compile(source).code.size(), plain.size());
  });
}

}  // namespace
}  // namespace jit::test
