#include <algorithm>
#include <set>

#include <fmt/format.h>

#include "compiler/plan/planner.hpp"
#include "compiler/spec/parsed.hpp"
#include "tools/kernjit/bench/commands.hpp"
#include "tools/kernjit/bench/contest.hpp"
#include "tools/kernjit/cli/commands.hpp"
#include "tools/kernjit/cli/shared.hpp"

namespace jit::tools {
namespace {

// The planner's own choice comes first.
Contest contest_for(const Spec& spec, Target target, RowRange rows, size_t count) {
  Contest contest{spec, sample_dims(spec, rows.typical()), {{chosen_candidate(spec, target, rows)}}};
  for (Candidate& candidate : ranked_candidates(spec, target, rows)) {
    if (contest.entrants.size() < count && candidate.name != contest.entrants[0].candidate.name)
      contest.entrants.push_back({std::move(candidate)});
  }
  return contest;
}

// The fastest entrant that `allowed` takes, if it beats the planner's.
const Entrant* winner(const Contest& contest, const auto& allowed) {
  const Entrant* planned = contest.entrants.data();
  const Entrant* best = planned;
  for (const Entrant& entrant : contest.entrants) {
    if (entrant.beats(*planned) && entrant.us() < best->us() && allowed(entrant)) best = &entrant;
  }
  return best;
}

// Specs that differ only in their bounds share a tuning, so the ranges that are not tuned now count too.
std::set<std::string> plans_outside(RowRange tuned, const Spec& spec, Target target, const Tuning& tuning) {
  std::set<std::string> names;
  for (const RowRange rows : all_ranges(spec, target, tuning)) {
    if (rows.max < tuned.min || rows.min > tuned.max)
      names.insert(chosen_candidate(spec, target, rows, tuning).name);
  }
  return names;
}

// One for each range of a spec. The largest gains come first to the binaries that are still to be had.
std::vector<const Entrant*> winners(std::span<const Contest> contests, const std::set<std::string>& taken) {
  std::vector<const Entrant*> chosen;
  std::vector<std::pair<double, size_t>> by_gain;
  for (const Contest& contest : contests) {
    const double best = winner(contest, [](const Entrant&) { return true; })->us();
    by_gain.emplace_back(best == 0 ? 1 : best / contest.entrants[0].us(), chosen.size());
    chosen.push_back(contest.entrants.data());
  }
  std::ranges::sort(by_gain);
  for (const auto& [ratio, range] : by_gain) {
    std::set<std::string> others = taken;
    for (size_t i = 0; i < chosen.size(); ++i) {
      if (i != range) others.insert(chosen[i]->candidate.name);
    }
    chosen[range] = winner(contests[range], [&](const Entrant& entrant) {
      return others.size() < kMostBinaries || others.contains(entrant.candidate.name);
    });
  }
  return chosen;
}

// Whether all of them ran and were right.
bool report(const Contest& contest, const std::string& place, bool verbose) {
  for (const auto& [candidate, module, failure, between, chained] : contest.entrants) {
    if (!failure.empty()) fmt::print(stderr, "kernjit: {}: {}: {}\n", place, candidate.name, failure);
    if (verbose && chained != 0)
      fmt::print("  {:9.2f} us between others, {:9.2f} after itself, cost {:9.2f}: {}\n", between, chained,
                 candidate.cost, candidate.name);
  }
  return std::ranges::all_of(contest.entrants, &std::string::empty, &Entrant::failure);
}

}  // namespace

int TuneCommand::operator()(const Options& options) const {
  Manifest manifest = read_manifests(files);
  if (!manifest.errors.empty()) throw InputError(manifest.errors[0]);
  // It has one plan, and runs once.
  std::erase_if(manifest.items,
                [](const Manifest::Item& item) { return item.spec.parsed().op_name == "pack4"; });
  check_writable(out);
  Tuning tuning = std::filesystem::exists(out) ? Tuning::read(out) : Tuning();
  Loader loader(options);
  const Target target = loader.target();

  std::vector<Contest> contests;
  for (const Manifest::Item& item : manifest.items) {
    for (const RowRange rows : variants_of(item.spec, target))
      contests.push_back(contest_for(item.spec, target, rows, candidates));
  }
  load_entrants(options, loader, contests);

  Gpu gpu;
  int status = 0;
  for (auto next = contests.begin(); const Manifest::Item& item : manifest.items) {
    const std::vector<RowRange> ranges = variants_of(item.spec, target);
    const std::span<Contest> of_spec(next, ranges.size());
    next += std::ssize(ranges);
    for (Contest& contest : of_spec) time_entrants(gpu, contest);
    const std::vector<const Entrant*> best =
        winners(of_spec, plans_outside({ranges.front().min, ranges.back().max}, item.spec, target, tuning));
    for (size_t i = 0; i < ranges.size(); ++i) {
      const std::string place = fmt::format("{} from row {}", item.place, ranges[i].min);
      if (!report(of_spec[i], place, verbose)) status = kFailed;
      if (best[i]->us() == 0) continue;
      fmt::print("{}: {:.2f} us planned, {:.2f} us with {}\n", place, of_spec[i].entrants[0].us(),
                 best[i]->us(), best[i]->candidate.name);
      tuning.choose(item.spec, target, ranges[i], best[i]->candidate.name);
    }
    std::fflush(stdout);
  }
  write_text(out, tuning.json());
  return status;
}

}  // namespace jit::tools
