#include "tools/kernjit/bench/timing.hpp"

#include <algorithm>
#include <chrono>
#include <numeric>
#include <thread>

#include "runtime/launch/driver.hpp"

namespace jit::tools {
namespace {

constexpr i64 kFewestSteps = 12;

CUevent new_event() {
  CUevent event = nullptr;
  KJ_CUDA(cuEventCreate, &event, CU_EVENT_DEFAULT);
  return event;
}

}  // namespace

Graph::Graph(const Gpu& gpu, size_t sets, const Step& step)
    : stream_(gpu.stream()), steps_(round_up(kFewestSteps, static_cast<i64>(sets))) {
  CUgraph captured = nullptr;
  KJ_CUDA(cuStreamBeginCapture, stream_, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
  try {
    for (size_t i = 0; i < steps_; ++i) step(i % sets);
  } catch (const Error&) {
    KJ_DRIVER(cuStreamEndCapture)(stream_, &captured);  // Or the stream would stay unusable.
    throw;
  }
  KJ_CUDA(cuStreamEndCapture, stream_, &captured);
  CUgraphExec graph = nullptr;
  KJ_CUDA(cuGraphInstantiateWithFlags, &graph, captured, 0);
  KJ_CUDA(cuGraphDestroy, captured);
  graph_ = {graph, KJ_DRIVER(cuGraphExecDestroy)};
}

double Graph::replay() const {
  static CUevent start = new_event();
  static CUevent end = new_event();
  for (CUevent event : {start, end}) {
    KJ_CUDA(cuGraphLaunch, graph_.get(), stream_);
    KJ_CUDA(cuEventRecord, event, stream_);
  }
  KJ_CUDA(cuEventSynchronize, end);
  float milliseconds = 0;
  KJ_CUDA(cuEventElapsedTime, &milliseconds, start, end);
  return milliseconds * 1e3 / static_cast<double>(steps_);
}

Timing summarize(std::vector<double> samples) {
  std::ranges::sort(samples);
  const double median = (samples[(samples.size() - 1) / 2] + samples[samples.size() / 2]) / 2;
  return {median, (samples.back() - samples.front()) / median};
}

std::vector<Timing> time_in_turn(const std::vector<Graph>& graphs, int rounds, double rest) {
  std::vector<std::vector<double>> samples(graphs.size());
  for (int round = 0; round < rounds; ++round) {
    for (size_t turn = 0; turn < graphs.size(); ++turn) {
      const size_t i = round % 2 == 0 ? turn : graphs.size() - 1 - turn;
      const auto start = std::chrono::steady_clock::now();
      samples[i].push_back(graphs[i].replay());
      std::this_thread::sleep_for(rest * (std::chrono::steady_clock::now() - start));
    }
  }
  std::vector<Timing> timings(graphs.size());
  std::ranges::transform(samples, timings.begin(), summarize);
  return timings;
}

std::vector<Timing> time_sustained(const std::vector<Graph>& graphs, std::chrono::milliseconds run) {
  std::vector<Timing> timings;
  for (const Graph& graph : graphs) {
    std::vector<double> samples;
    for (const auto start = std::chrono::steady_clock::now(); std::chrono::steady_clock::now() - start < run;)
      samples.push_back(graph.replay());
    samples.erase(samples.begin(), samples.begin() + std::ssize(samples) / 2);
    // The mean, since the clock swings about the limit.
    timings.push_back({std::reduce(samples.begin(), samples.end()) / static_cast<double>(samples.size()),
                       summarize(samples).spread});
  }
  return timings;
}

double copy_tb_per_s(Gpu& gpu) {
  constexpr i64 kHalf = i64{1} << 29;
  const Buffer memory(2 * kHalf, true);
  gpu.fill(memory, DType::bf16, 0, 1);
  const Graph graph(gpu, 1, [&](size_t) { gpu.copy(memory.data() + kHalf, memory.data(), kHalf, true); });
  return 2 * kHalf / time_in_turn({graph}, 7)[0].us / 1e6;
}

Step fastest(const Gpu& gpu, size_t sets, const std::vector<Step>& steps) {
  std::vector<Graph> graphs;
  for (const Step& step : steps) {
    step(0);  // Whatever it sets up on first use cannot be captured.
    graphs.emplace_back(gpu, sets, step);
  }
  const std::vector<Timing> heats = time_in_turn(graphs, 2);
  return steps.at(std::ranges::min_element(heats, {}, &Timing::us) - heats.begin());
}

}  // namespace jit::tools
