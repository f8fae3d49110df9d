#include <chrono>
#include <thread>

#include <fmt/format.h>

#include "tools/kernjit/bench/holder.hpp"
#include "tools/kernjit/bench/products.hpp"
#include "tools/kernjit/bench/suite.hpp"

namespace jit::tools {
namespace {

constexpr int kRounds = 4;
constexpr std::chrono::milliseconds kRest{100};  // Both sides then start from the same clock.

Row measure_beside_holder(Runtime& runtime, Gpu& gpu, i64 m, i64 n, i64 k, int held) {
  const Product product{"rowwise", m, n, k};
  const Kernel kernel = runtime.get_kernel(product.spec());
  Workload workload(gpu, kernel.spec(), {{"M", m}});
  const Step step = [&](size_t set) { kernel.launch(workload.arguments(set), gpu.stream()); };
  step(0);
  const Graph graph(gpu, workload.sets(), step);
  graph.replay();
  std::vector<double> alone;
  std::vector<double> beside;
  for (int round = 0; round < kRounds; ++round) {
    std::this_thread::sleep_for(kRest);
    alone.push_back(graph.replay());
    gpu.fill(workload.buffer("out"), DType::bf16, 0, 0);
    std::this_thread::sleep_for(kRest);
    const Holder holder(gpu, held);
    beside.push_back(graph.replay());
  }
  return {.suite = "shared",
          .shape = fmt::format("{}x{}x{}, {} SMs held", m, n, k, held),
          .ours = summarize(beside),
          .rival = summarize(alone),
          .flops = product.flops(),
          .error = rowwise_gemm(m, n, k).check({runtime, gpu, workload})};
}

}  // namespace

std::vector<Row> measure_shared(Runtime& runtime, Gpu& gpu) {
  std::vector<Row> rows;
  for (const int held : {1, 66}) {
    rows.push_back(measure_beside_holder(runtime, gpu, 8192, 8192, 8192, held));
    for (const i64 m : {16, 300}) rows.push_back(measure_beside_holder(runtime, gpu, m, 1280, 8192, held));
  }
  return rows;
}

}  // namespace jit::tools
