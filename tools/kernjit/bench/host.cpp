#include <unistd.h>

#include <chrono>

#include <fmt/format.h>

#include "runtime/launch/driver.hpp"
#include "tools/kernjit/bench/suite.hpp"

namespace jit::tools {
namespace {

// The first of the samples is dropped: it pays for loading libraries.
template <class Action>
Timing time_host(int samples, int repeats, const Gpu& gpu, Action action) {
  std::vector<double> times;
  for (int sample = 0; sample <= samples; ++sample) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < repeats; ++i) action();
    const std::chrono::duration<double, std::micro> elapsed = std::chrono::steady_clock::now() - start;
    if (sample > 0) times.push_back(elapsed.count() / repeats);
    gpu.synchronize();  // So that no launch waits for room in the queue.
  }
  return summarize(times);
}

void measure_spec(Gpu& gpu, const Case& which, const std::filesystem::path& cache, std::vector<Row>& rows) {
  const auto add = [&](std::string_view what, Timing ours, Timing rival = {}) {
    rows.push_back(
        {.suite = "host", .shape = fmt::format("{}: {}", what, which.shape), .ours = ours, .rival = rival});
  };
  const auto make_ready = [&](const Options& options) {
    const BatchReport report = Runtime(options).warmup(Manifest::parse(which.spec.canonical()));
    if (report.failed != 0) throw Error(report.errors[0]);
  };
  add("compile", time_host(3, 1, gpu, [&] { make_ready({}); }));
  add("disk hit", time_host(15, 1, gpu, [&] { make_ready({.cache_dir = cache}); }));

  Runtime runtime({.cache_dir = cache});
  const Spec& spec = which.spec;
  add("get_kernel", time_host(15, 10'000, gpu, [&] { runtime.get_kernel(spec); }));

  const Kernel kernel = runtime.get_kernel(spec);
  const Workload workload(gpu, spec, sample_dims(spec, 1));
  const std::vector<Argument> arguments = workload.arguments(0);
  CUfunction nothing = gpu.function("nothing");
  add("launch",
      time_host(31, 200, gpu, [&] { kernel.launch(arguments, gpu.stream(), workload.options(true)); }),
      time_host(31, 200, gpu, [&] {
        KJ_CUDA(cuLaunchKernel, nothing, 1, 1, 1, 32, 1, 1, 0, gpu.stream(), nullptr, nullptr);
      }));
}

}  // namespace

std::vector<Row> measure_host(Gpu& gpu, const std::vector<Suite>& suites) {
  std::string cache = std::filesystem::temp_directory_path() / "kernjit-bench-XXXXXX";
  if (mkdtemp(cache.data()) == nullptr) throw Error("cannot create " + cache);
  std::vector<Row> rows;
  for (const Suite& suite : suites) {
    Case first = suite.cases.front();
    first.shape = suite.name + ' ' + first.shape;
    measure_spec(gpu, first, cache, rows);
  }
  std::filesystem::remove_all(cache);
  return rows;
}

}  // namespace jit::tools
