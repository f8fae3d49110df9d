// What tools/demo runs: times each spec of a folder cold and cached, then runs kernels and checks the
// results.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <functional>
#include <map>
#include <random>
#include <set>

#include <jit/jit.hpp>

#include "array.hpp"

namespace {

namespace fs = std::filesystem;
using std::int64_t;
using Values = std::function<double(int64_t index)>;

// A kernel with its operands.
struct Call {
  jit::Kernel kernel;
  std::map<std::string, Array> operands;

  const Array& operator[](const std::string& name) const { return operands.at(name); }

  const Call& run() const {
    const bool on_gpu = kernel.target() != "cpu";
    std::vector<jit::Argument> arguments;
    arguments.reserve(operands.size());
    for (const auto& [name, array] : operands) arguments.push_back({name, array.tensor()});
    const Array workspace({.bytes = kernel.workspace_bytes()}, on_gpu);
    kernel.launch(arguments, nullptr, {const_cast<void*>(workspace.tensor().data), kernel.workspace_bytes()});
    if (on_gpu) call_driver("cuCtxSynchronize");
    return *this;
  }
};

struct Demo {
  fs::path specs;
  jit::Runtime runtime;
  std::mt19937 random = {};
  bool passed = true;

  // Allocates the operands that are not given. Inputs of bf16 start as noise, all others as zeros.
  Call prepare(const std::string& spec, const jit::DimValues& dims, std::map<std::string, Array> given = {}) {
    Call call{runtime.get_kernel(jit::Spec::read(specs / (spec + ".json"))), std::move(given)};
    std::normal_distribution<float> noise;
    for (const jit::OperandInfo& info : call.kernel.operands(dims)) {
      const auto [operand, is_new] = call.operands.try_emplace(info.name, info, runtime.target() != "cpu");
      if (is_new && info.access == jit::Access::read && info.dtype == jit::DType::bf16) {
        operand->second.fill([&](int64_t) { return noise(random); });
      }
    }
    return call;
  }

  // The default limit is half a step of e4m3, which has three bits of mantissa.
  void check(const char* what, const Array& result, const Values& expected, double limit = 1.0 / 16) {
    double error = 0;
    double norm = 0;
    for (int64_t i = 0, count = result.size(); i < count; ++i) {
      const double wanted = expected(i);
      error += (result[i] - wanted) * (result[i] - wanted);
      norm += wanted * wanted;
    }
    error = std::sqrt(error / norm);
    passed &= error <= limit;
    std::printf("  %-58s error %.4f, limit %.4f: %s\n", what, error, limit, error <= limit ? "ok" : "WRONG");
  }
};

void quantize_rowwise(Demo& demo) {
  const jit::DimValues dims = {{"M", 100}};
  const Call quantized = demo.prepare("quantize_rowwise", dims).run();
  const Call back =
      demo.prepare("dequantize_rowwise", dims, {{"q", quantized["q"]}, {"scale", quantized["scale"]}}).run();
  const Array& x = quantized["x"];
  demo.check("quantize and pad rows, dequantize, compare with x", back["out"],
             [&](int64_t i) { return i % 5120 < 5000 ? x[i / 5120 * 5000 + i % 5120] : 0; });
}

void quantize_blockwise(Demo& demo) {
  constexpr int64_t kRows = 144;
  constexpr int64_t kCols = 7168;
  const Call both = demo.prepare("quantize_blockwise", {{"M", kRows}}).run();
  const Array& x = both["x"];
  const auto dequantize = [&](int64_t rows, int64_t cols, const Array& q, const Array& scale) {
    return demo.prepare("dequantize_blockwise", {{"M", rows}, {"K", cols}}, {{"q", q}, {"scale", scale}})
        .run()["out"];
  };
  demo.check("quantize 1x128 blocks, dequantize, compare with x",
             dequantize(kRows, kCols, both["q"], both["scale"]), [&](int64_t i) { return x[i]; });
  demo.check("the transposed output of that launch, likewise",
             dequantize(kCols, kRows, both["q_t"], both["scale_t"]),
             [&](int64_t i) { return x[i % kRows * kCols + i / kRows]; });
}

void quantize_and_multiply(Demo& demo) {
  constexpr int64_t kTokens = 24;
  constexpr int64_t kChannels = 256;
  constexpr int64_t kDepth = 5000;  // The GEMM's K is the padded 5120.
  const Call a = demo.prepare("quantize_rowwise", {{"M", kTokens}}).run();
  const Call b = demo.prepare("quantize_rowwise", {{"M", kChannels}}).run();
  const Call product =
      demo.prepare("gemm_rowwise", {{"M", kTokens}},
                   {{"a", a["q"]}, {"a_scale", a["scale"]}, {"b", b["q"]}, {"b_scale", b["scale"]}})
          .run();
  const Array& x = a["x"];
  const Array& w = b["x"];
  demo.check("quantize x and w, multiply, compare with their product", product["out"], [&](int64_t i) {
    double sum = 0;
    for (int64_t k = 0; k < kDepth; ++k) sum += x[i / kChannels * kDepth + k] * w[i % kChannels * kDepth + k];
    return sum;
  });
}

void kv_cache(Demo& demo) {
  constexpr int64_t kTokens = 48;  // Three blocks of 16, which the sequence takes from the last to the first.
  const Call write = demo.prepare("kv_write", {{"M", kTokens}, {"P", 1}, {"blocks", 3}});
  write["slots"].fill([](int64_t token) { return (2 - token / 16) * 16 + token % 16; });
  for (const char* scale : {"k_scale", "v_scale"}) write[scale].fill([](int64_t) { return 0.04; });
  const Call gather =
      demo.prepare("kv_gather", {{"blocks", 3}, {"sequences", 1}, {"columns", 3}, {"longest", kTokens}},
                   {{"k_cache", write["k_cache"]},
                    {"v_cache", write["v_cache"]},
                    {"k_scale", write["k_scale"]},
                    {"v_scale", write["v_scale"]}});
  gather["block_table"].fill([](int64_t column) { return 2 - column; });
  gather["seq_lens"].fill([](int64_t) { return kTokens; });
  write.run();
  demo.check("write a paged FP8 cache, gather, compare with v", gather.run()["v"],
             [&](int64_t i) { return write["v"][i]; });
}

constexpr void (*kChecks[])(Demo&) = {quantize_rowwise, quantize_blockwise, quantize_and_multiply, kv_cache};

// Each step takes a new Runtime, which knows only what is on disk.
void show_times(const fs::path& specs, const jit::Options& options, decltype(&jit::Runtime::warmup) step) {
  std::printf("  %-28s %8s %11s %11s\n", "spec", "variants", "cold", "cached");
  for (const fs::path& file : std::set<fs::path>(fs::directory_iterator(specs), {})) {
    const jit::Manifest manifest = jit::Manifest::read(file);
    jit::BatchReport report;
    double milliseconds[2];
    for (double& elapsed : milliseconds) {
      const auto start = std::chrono::steady_clock::now();
      report = (jit::Runtime(options).*step)(manifest, {});
      elapsed = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
      if (report.failed != 0) throw jit::Error(report.errors[0]);
    }
    if (report.compiled != 0)
      throw jit::Error(file.string() + " was compiled again: the cache did not keep it");
    std::printf("  %-28s %8zu %8.1f ms %8.1f ms\n", file.filename().c_str(), report.kernels, milliseconds[0],
                milliseconds[1]);
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) throw jit::InputError("usage: example_demo run|compile TARGET SPEC_FOLDER");
  jit::Options options = jit::Options::from_environment();
  options.target = argv[2];
  if (argv[1] == std::string_view("compile")) {
    std::printf("\nGenerating and compiling for %s:\n", argv[2]);
    show_times(argv[3], options, &jit::Runtime::precompile);
    return 0;
  }

  Demo demo{argv[3], jit::Runtime(options)};
  std::printf("\nGenerating, compiling and loading for %s:\n", std::string(demo.runtime.target()).c_str());
  show_times(demo.specs, options, &jit::Runtime::warmup);
  std::printf("\nRunning, with errors relative in norm:\n");
  for (const auto check : kChecks) check(demo);
  return demo.passed ? 0 : 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
