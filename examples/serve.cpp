// A server's life, in a folder that holds a model.json. `example_serve build` fills the cache and needs no
// GPU; with no argument it warms up and quantizes a batch on the GPU.
#include <algorithm>
#include <cstdint>
#include <cstdio>
#include <stdexcept>
#include <string_view>

#include <jit/jit.hpp>

#include "driver.hpp"

namespace {

void build() {
  jit::Options options = jit::Options::from_environment();
  options.target = "sm_90a";
  const jit::BatchReport report = jit::Runtime(options).precompile(jit::Manifest::read("model.json"));
  if (report.failed != 0) throw std::runtime_error(report.errors.front());
  std::printf("%zu compiled, %zu cached\n", report.compiled, report.cached);
}

void warm_up() {
  const jit::BatchReport report = jit::warmup(jit::Manifest::read("model.json"));
  if (report.failed != 0) throw std::runtime_error(report.errors.front());

  const jit::Counters counters = jit::default_runtime().counters();
  std::printf("%zu hits, %zu compiles\n", counters.hits, counters.compiles);
}

void step(std::int64_t m, const void* x, void* q, float* scale, jit::Stream stream) {
  static const jit::Kernel quantize = jit::get_kernel(R"({
    "op": "quantize", "x": {"dtype": "bf16", "shape": ["M", 7168]}, "recipe": "fbgemm_row"})");

  quantize({{"x", {x, jit::DType::bf16, {m, 7168}}},
            {"q", {q, jit::DType::e4m3, {m, 7168}}},
            {"scale", {scale, jit::DType::f32, {m}}}},
           stream);
}

void serve() {
  constexpr std::int64_t kRows = 4;
  constexpr std::size_t kElements = kRows * 7168;
  void* x = shared_memory(2 * kElements, true);
  void* q = shared_memory(kElements, true);
  auto* scale = static_cast<float*>(shared_memory(kRows * sizeof(float), true));
  std::fill_n(static_cast<std::uint16_t*>(x), kElements, 0x4460);  // 896, twice the largest code.
  step(kRows, x, q, scale, nullptr);
  call_driver("cuCtxSynchronize");
  std::printf("scale %g\n", scale[0]);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc > 1 && argv[1] == std::string_view("build")) {
    build();
  } else {
    warm_up();
    serve();
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
