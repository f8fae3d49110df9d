#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>

#include <fmt/format.h>

#include "compiler/planner.hpp"
#include "runtime/driver.hpp"
#include "runtime/loader.hpp"
#include "runtime/parallel.hpp"
#include "tools/bench/commands.hpp"
#include "tools/cli/commands.hpp"
#include "tools/cli/shared.hpp"

namespace jit::tools {
namespace {

constexpr int kRounds = 4;
constexpr double kRest = 1;           // At the power limit the clock swings by more than good plans differ.
constexpr double kWorthwhile = 0.99;  // A smaller gain is noise.
// Plans may sum in different orders, and under fast accumulation truncate at different places.
constexpr Tolerance kFloatTolerance{.rtol = 0x1p-7, .atol = 0.1, .norm = 0.01};
constexpr Tolerance kFp8Tolerance{.rtol = 0.25, .atol = 0.01, .norm = 0.01};

struct Entrant {
  Candidate candidate;
  const Module* module = nullptr;
  std::string failure;
  double us = 0;
};

// One variant of one spec. The first entrant is the planner's choice.
struct Contest {
  const Manifest::Item* item;
  RowRange rows;
  std::vector<Entrant> entrants;
};

Variant variant_of(const Loader& loader, const Spec& spec, const Candidate& candidate) {
  Plan plan = candidate.build();
  plan.name = candidate.name;
  return loader.variant(spec, std::move(plan));
}

using Tasks = std::vector<std::pair<const Spec*, Entrant*>>;

// NVRTC holds a process-wide lock for a sixth of each compile, so past six cores only processes add speed.
// They pass their results through the disk cache, and whatever they fail at is tried again by load_all.
void precompile_in_processes(Loader& loader, const Tasks& tasks) {
  const size_t count = usable_cores();
  for (size_t child = 0; child < count; ++child) {
    if (fork() != 0) continue;
    try {
      bool compiled = false;
      for (size_t i = child; i < tasks.size(); i += count) {
        loader.precompile(variant_of(loader, *tasks[i].first, tasks[i].second->candidate), compiled);
      }
    } catch (const std::exception&) {
      _exit(kFailed);
    }
    _exit(0);
  }
  while (wait(nullptr) > 0) continue;
}

void load_all(Loader& loader, const Tasks& tasks) {
  CUcontext context = cuda::current_context();
  parallel_for(tasks.size(), usable_cores(), [&](size_t index) {
    const auto [spec, entrant] = tasks[index];
    try {
      KJ_CUDA(cuCtxSetCurrent, context);
      bool compiled = false;
      entrant->module = &loader.load(variant_of(loader, *spec, entrant->candidate), compiled);
    } catch (const std::exception& error) {
      entrant->failure = error.what();
    }
  });
}

// Holds what the first plan writes, and every other plan to it.
class Referee {
 public:
  Referee(Gpu& gpu, const Workload& workload) : gpu_(gpu), workload_(workload) {}

  void check(const Step& step) {
    for (const OperandInfo& operand : workload_.operands()) {
      if (operand.access != Access::read) gpu_.fill(workload_.buffer(operand.name), operand.dtype, 1, 0);
    }
    step(0);
    for (const OperandInfo& operand : workload_.operands()) {
      if (operand.access == Access::read) continue;
      const Tensor got = workload_.tensor(operand.name);
      const i64 bytes = round_up(static_cast<i64>(operand.bytes), 16);
      const auto [want, is_first] = wanted_.try_emplace(operand.name, bytes, true);
      if (is_first) gpu_.copy(want->second.data(), got.data, bytes, false);
      gpu_.compare(got, {want->second.data(), got.dtype}, bytes / size_of(got.dtype),
                   size_of(got.dtype) == 1 ? kFp8Tolerance : kFloatTolerance);
    }
  }

 private:
  Gpu& gpu_;
  const Workload& workload_;
  std::map<std::string, Buffer> wanted_;
};

void time_entrants(Gpu& gpu, Contest& contest) {
  const Spec& spec = contest.item->spec;
  const Workload workload(gpu, spec, sample_dims(spec, contest.rows.typical()));
  const LaunchOptions options = workload.options(true);
  Referee referee(gpu, workload);
  std::vector<Graph> graphs;
  for (Entrant& entrant : contest.entrants) {
    const Step step = [&](size_t set) {
      const std::vector<Argument> arguments = workload.arguments(set);
      entrant.module->launch(Binding(spec.parsed(), arguments, options), gpu.stream(), options);
    };
    try {
      if (entrant.module == nullptr) throw Error(entrant.failure);
      referee.check(step);
      graphs.emplace_back(gpu, workload.sets(), step);
    } catch (const Error& error) {
      entrant.failure = error.what();
      if (graphs.empty()) return;  // Without the first there is nothing to check the others against.
    }
  }
  const std::vector<Timing> timings = time_in_turn(graphs, kRounds, kRest);
  auto timing = timings.begin();
  for (Entrant& entrant : contest.entrants) {
    if (entrant.failure.empty()) entrant.us = (timing++)->us;
  }
}

}  // namespace

int TuneCommand::operator()(const Options& options) const {
  const Manifest manifest = read_manifests(files);
  if (!manifest.errors.empty()) throw InputError(manifest.errors[0]);
  check_writable(out);
  Tuning tuning = std::filesystem::exists(out) ? Tuning::read(out) : Tuning();
  Loader loader(options);

  std::vector<Contest> contests;
  for (const Manifest::Item& item : manifest.items) {
    for (const RowRange rows : variants_of(item.spec, loader.target())) {
      Contest& contest = contests.emplace_back(Contest{&item, rows});
      for (Candidate& candidate : ranked_candidates(item.spec, loader.target(), rows)) {
        if (contest.entrants.size() < candidates) contest.entrants.push_back({std::move(candidate)});
      }
    }
  }
  Tasks tasks;
  for (Contest& contest : contests) {
    for (Entrant& entrant : contest.entrants) tasks.emplace_back(&contest.item->spec, &entrant);
  }
  if (!options.cache_dir.empty()) precompile_in_processes(loader, tasks);
  load_all(loader, tasks);

  Gpu gpu;
  int status = 0;
  for (Contest& contest : contests) {
    time_entrants(gpu, contest);
    const std::string place = fmt::format("{} from row {}", contest.item->place, contest.rows.min);
    const Entrant* planned = contest.entrants.data();
    const Entrant* best = planned;
    for (const Entrant& entrant : contest.entrants) {
      if (!entrant.failure.empty()) {
        fmt::print(stderr, "kernjit: {}: {}: {}\n", place, entrant.candidate.name, entrant.failure);
        status = kFailed;
      }
      if (entrant.us == 0) continue;
      if (verbose)
        fmt::print("  {:9.2f} us, cost {:9.2f}: {}\n", entrant.us, entrant.candidate.cost,
                   entrant.candidate.name);
      if (entrant.us < std::min(best->us, kWorthwhile * planned->us)) best = &entrant;
    }
    if (planned->us == 0) continue;
    fmt::print("{}: {:.2f} us planned, {:.2f} us with {}\n", place, planned->us, best->us,
               best->candidate.name);
    std::fflush(stdout);
    tuning.choose(contest.item->spec, loader.target(), contest.rows, best->candidate.name);
  }
  write_text(out, tuning.json());
  return status;
}

}  // namespace jit::tools
