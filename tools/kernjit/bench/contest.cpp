#include "tools/kernjit/bench/contest.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include "compiler/spec/parsed.hpp"
#include "runtime/launch/driver.hpp"
#include "runtime/launch/parallel.hpp"
#include "tools/kernjit/bench/referee.hpp"

namespace jit::tools {
namespace {

constexpr int kRounds = 4;
constexpr double kRest = 1;  // At the power limit the clock swings by more than good plans differ.
constexpr std::chrono::milliseconds kSustainedRun{200};  // Each follows another that met the limit.
constexpr double kWorthwhile = 0.99;

// The entrants that have the same binary.
struct Task {
  Variant variant;
  std::vector<Entrant*> entrants;
};

std::vector<Task> tasks_of(const Loader& loader, std::span<Contest> contests) {
  std::vector<Task> tasks;
  std::map<std::string, size_t> by_key;
  for (Contest& contest : contests) {
    for (Entrant& entrant : contest.entrants) {
      Variant variant = loader.variant(contest.spec, entrant.candidate.plan());
      const auto [found, is_new] = by_key.try_emplace(variant.key, tasks.size());
      if (is_new) tasks.push_back({std::move(variant)});
      tasks[found->second].entrants.push_back(&entrant);
    }
  }
  return tasks;
}

// NVRTC holds a process-wide lock for a sixth of each compile, so past six cores only processes add speed.
// They pass their results through the disk cache, and whatever they fail at is tried again on loading.
void precompile_in_processes(Loader& loader, const std::vector<Task>& tasks) {
  const size_t count = usable_cores();
  for (size_t child = 0; child < count; ++child) {
    if (fork() != 0) continue;
    try {
      bool compiled = false;
      for (size_t i = child; i < tasks.size(); i += count) loader.precompile(tasks[i].variant, compiled);
    } catch (const std::exception&) {
      _exit(EXIT_FAILURE);
    }
    _exit(EXIT_SUCCESS);
  }
  while (wait(nullptr) > 0) continue;
}

// Stands for the norm or quantize ahead of a layer: it writes the first operand, which then lies in L2.
Step input_writer(Gpu& gpu, const Workload& workload) {
  const OperandInfo& input = workload.operands().front();
  const auto bytes = static_cast<i64>(input.bytes);
  const Buffer source(bytes, true);
  gpu.copy(source.data(), workload.tensor(input.name).data, bytes, false);
  return [=, &gpu, &workload](size_t set) {
    gpu.copy(const_cast<void*>(workload.tensor(input.name, set).data), source.data(), bytes, true);
  };
}

}  // namespace

void load_entrants(const Options& options, Loader& loader, std::span<Contest> contests) {
  const std::vector<Task> tasks = tasks_of(loader, contests);
  if (!options.cache_dir.empty()) precompile_in_processes(loader, tasks);
  CUcontext context = cuda::current_context();
  parallel_for(tasks.size(), usable_cores(), [&](size_t index) {
    const Task& task = tasks[index];
    try {
      KJ_CUDA(cuCtxSetCurrent, context);
      bool compiled = false;
      const Module& module = loader.load(task.variant, compiled);
      for (Entrant* entrant : task.entrants) entrant->module = &module;
    } catch (const std::exception& error) {
      for (Entrant* entrant : task.entrants) entrant->failure = error.what();
    }
  });
}

bool Entrant::beats(const Entrant& other) const {
  return us() != 0 && us() < kWorthwhile * other.us() && us_between <= other.us_between &&
         us_chained <= other.us_chained;
}

void time_entrants(Gpu& gpu, Contest& contest) {
  const Spec& spec = contest.spec;
  const Workload workload(gpu, spec, contest.dims);
  const LaunchOptions options = workload.options(true);
  Referee referee(gpu, workload);
  const Step neighbour = input_writer(gpu, workload);
  std::vector<Graph> chained;
  std::vector<Graph> between;
  for (Entrant& entrant : contest.entrants) {
    const Step step = [&](size_t set) {
      const std::vector<Argument> arguments = workload.arguments(set);
      entrant.module->launch(Binding(spec.parsed(), workload.workspace_layout(), arguments, options),
                             gpu.stream(), options);
    };
    try {
      if (entrant.module == nullptr) throw Error(entrant.failure);
      referee.check(step);
      Graph alone(gpu, workload.sets(), step);
      if (!contest.sustained)
        between.emplace_back(gpu, workload.sets(), [&](size_t set) { neighbour(set), step(set); });
      chained.push_back(std::move(alone));
    } catch (const Error& error) {
      entrant.failure = error.what();
      if (chained.empty()) return;  // Without the first there is nothing to check the others against.
    }
  }
  if (!contest.sustained) between.emplace_back(gpu, workload.sets(), neighbour);
  // A product that meets the power limit is too long for its neighbours to count.
  const std::vector<Timing> alone =
      contest.sustained ? time_sustained(chained, kSustainedRun) : time_in_turn(chained, kRounds, kRest);
  const std::vector<Timing> pairs = time_in_turn(between, kRounds, kRest);
  for (size_t i = 0; Entrant & entrant : contest.entrants) {
    if (!entrant.failure.empty()) continue;
    entrant.us_chained = alone[i].us;
    entrant.us_between = contest.sustained ? alone[i].us : pairs[i].us - pairs.back().us;
    ++i;
  }
}

}  // namespace jit::tools
