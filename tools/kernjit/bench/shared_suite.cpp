#include <chrono>
#include <thread>

#include <fmt/format.h>

#include "tools/kernjit/bench/holder.hpp"
#include "tools/kernjit/bench/products.hpp"
#include "tools/kernjit/bench/suite.hpp"

namespace jit::tools {
namespace {

constexpr int kRounds = 4;
constexpr std::chrono::milliseconds kRest{40};  // Both sides then start from the same clock.

Timing beside_holder(Gpu& gpu, const Graph& graph, int held) {
  std::vector<double> samples;
  for (int round = 0; round < kRounds; ++round) {
    std::this_thread::sleep_for(kRest);
    std::optional<Holder> holder;
    if (held > 0) holder.emplace(gpu, held);
    samples.push_back(graph.replay());
  }
  return summarize(samples);
}

void add_rows(Runtime& runtime, Gpu& gpu, const Product& product, std::vector<Row>& rows) {
  const Case which = gemm_case(product);
  const Kernel kernel = runtime.get_kernel(which.spec);
  Workload workload(gpu, kernel.spec(), {{"M", product.m}});
  const Trial trial{runtime, gpu, workload};
  const Step step = [&](size_t set) { kernel.launch(workload.arguments(set), gpu.stream()); };
  step(0);
  const Graph ours(gpu, workload.sets(), step);
  const std::vector<Step> rivals = which.rivals(trial);
  std::optional<Graph> rival;
  if (!rivals.empty()) rival.emplace(gpu, workload.sets(), fastest(gpu, workload.sets(), rivals));
  ours.replay();
  for (const int held : {0, 1, 66}) {
    Row& row = rows.emplace_back(Row{
        .suite = "shared", .shape = fmt::format("{}, {} SMs held", which.shape, held), .flops = which.flops});
    if (rival) row.rival = beside_holder(gpu, *rival, held);
    gpu.fill(workload.buffer("out"), DType::bf16, 0, 0);
    row.ours = beside_holder(gpu, ours, held);
    row.error = which.check(trial);
  }
}

}  // namespace

std::vector<Row> measure_shared(Runtime& runtime, Gpu& gpu) {
  std::vector<Row> rows;
  for (const auto& [m, n] : {std::pair{8192, 8192}, {300, 1280}, {16, 1280}})
    add_rows(runtime, gpu, {"rowwise", m, n, 8192}, rows);
  return rows;
}

}  // namespace jit::tools
