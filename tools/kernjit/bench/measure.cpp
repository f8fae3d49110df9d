#include <chrono>
#include <memory>
#include <thread>

#include "tools/kernjit/bench/suite.hpp"

namespace jit::tools {
namespace {

constexpr int kRounds = 8;
constexpr double kLongUs = 100;
// Or a row inherits the clock that the work before it drove down.
constexpr std::chrono::milliseconds kRest{40}, kLongRest{150};

// It overlaps its launches just as our kernels do.
Step copy_rival(Gpu& gpu, i64 bytes, size_t sets) {
  const i64 half = round_up(bytes / 2, 256);
  const Buffer memory(2 * half * sets, true);
  gpu.fill(memory, DType::bf16, 0, 1);
  return [=, &gpu](size_t set) {
    gpu.copy(memory.data() + (2 * set + 1) * half, memory.data() + 2 * set * half, half, true);
  };
}

}  // namespace

decltype(Case::rivals) own_kernel(const Spec& spec) {
  return [spec](const Trial& trial) {
    const Kernel kernel = trial.runtime.get_kernel(spec);
    const auto own = std::make_shared<Workload>(trial.gpu, spec, sample_dims(spec, 1));
    return std::vector<Step>{[kernel, own, stream = trial.gpu.stream()](size_t set) {
      kernel.launch(own->arguments(set % own->sets()), stream, own->options(true));
    }};
  };
}

Row measure(Runtime& runtime, Gpu& gpu, const std::string& suite, const Case& which, double copy_tb_per_s) {
  const Kernel kernel = runtime.get_kernel(which.spec);
  Workload workload(gpu, kernel.spec(), sample_dims(kernel.spec(), 1));
  const Trial trial{runtime, gpu, workload};
  if (which.prepare) which.prepare(trial);
  const i64 bytes = which.bytes != 0 ? which.bytes : workload.bytes();
  Row row{.suite = suite,
          .shape = which.shape,
          .group = which.group,
          .tokens = which.tokens,
          .flops = which.flops,
          .bytes = static_cast<double>(bytes)};

  std::vector<Step> steps;  // They own memory that the graphs use.
  std::vector<Graph> graphs;
  const auto capture = [&](const Step& main, Lead lead) {
    const Step lead_in = which.lead_in ? which.lead_in(trial, lead) : [](size_t) {};
    steps.emplace_back([=](size_t set) {
      lead_in(set);
      main(set);
    });
    steps.back()(0);
    graphs.emplace_back(gpu, workload.sets(), steps.back());
  };
  for (const Lead lead : {Lead::serial, Lead::overlapped}) {
    const LaunchOptions options = workload.options(lead == Lead::overlapped);
    capture([&, options](size_t set) { kernel.launch(workload.arguments(set), gpu.stream(), options); },
            lead);
  }
  row.error = which.check(trial);
  const std::vector<Step> rivals =
      which.rivals ? which.rivals(trial) : std::vector{copy_rival(gpu, bytes, workload.sets())};
  if (!rivals.empty()) capture(fastest(gpu, workload.sets(), rivals), Lead::rival);

  std::this_thread::sleep_for(kRest);
  const std::vector<Timing> timings = time_in_turn(graphs, kRounds);
  row.serial_us = timings[0].us;
  row.ours = timings[1];
  if (which.line_start_us) row.rival.us = *which.line_start_us + row.bytes / copy_tb_per_s / 1e6;
  if (!rivals.empty()) row.rival = timings[2];
  row.burst_ratio = row.ratio();
  if (row.flops == 0 || row.ours.us <= kLongUs) return row;

  // From idle the clock swings about the limit for seconds, so each side runs both first and last.
  const Graph& rival = graphs.back();
  const auto sustained = time_sustained(rivals.empty() ? std::vector{graphs[1], graphs[1]}
                                                       : std::vector{rival, graphs[1], graphs[1], rival});
  const auto mean = [](Timing a, Timing b) {
    return Timing{(a.us + b.us) / 2, std::max(a.spread, b.spread)};
  };
  const Timing ours = mean(sustained[sustained.size() / 2 - 1], sustained[sustained.size() / 2]);
  row.serial_us *= ours.us / row.ours.us;  // What overlap gains is known from the short replays.
  row.ours = ours;
  if (!rivals.empty()) row.rival = mean(sustained.front(), sustained.back());
  std::this_thread::sleep_for(kLongRest);
  return row;
}

}  // namespace jit::tools
