#include "runtime/loading/batch.hpp"

#include <algorithm>
#include <mutex>
#include <optional>
#include <tuple>

#include <fmt/format.h>

#include "runtime/launch/parallel.hpp"

namespace jit {
namespace {

struct Task {
  const Manifest::Item* item;
  RowRange rows;
  std::optional<Variant> variant;
  bool compiled = false;
  std::string error;

  template <class Step>
  void attempt(const Step& step) try {
    step();
  } catch (const std::exception& failure) {
    error = item->place + ": " + failure.what();
  }
};

std::vector<Task> plan_all(const Loader& loader, const Manifest& manifest, size_t threads) {
  std::vector<std::vector<RowRange>> ranges(manifest.items.size());
  parallel_for(ranges.size(), threads,
               [&](size_t index) { ranges[index] = loader.distinct_ranges(manifest.items[index].spec); });
  std::vector<Task> tasks;
  for (size_t index = 0; index < ranges.size(); ++index) {
    for (const RowRange rows : ranges[index]) tasks.push_back({&manifest.items[index], rows});
  }
  parallel_for(tasks.size(), threads, [&](size_t index) {
    Task& task = tasks[index];
    task.attempt([&] { task.variant = loader.variant(task.item->spec, task.rows); });
  });
  return tasks;
}

// Neighbouring ranges, and other specs, often come to the same binary. The distinct ones are dealt out op by
// op, since the op is what decides a compile's length.
std::vector<Task*> deal(std::vector<Task>& tasks, const BatchOptions& options) {
  std::map<std::tuple<std::string_view, std::string_view>, Task*> distinct;
  for (Task& task : tasks) {
    if (task.variant) distinct.try_emplace({task.item->spec.parsed().op_name, task.variant->key}, &task);
  }
  std::vector<Task*> hand;
  for (size_t position = 0; const auto& [order, task] : distinct) {
    if (position++ % options.shards == options.shard) hand.push_back(task);
  }
  // The longest begin first, or the other cores would idle while they end.
  std::ranges::stable_sort(hand, std::greater(),
                           [](Task* task) { return task->variant->source.text.size(); });
  return hand;
}

}  // namespace

BatchReport for_each_variant(const Loader& loader, const Manifest& manifest, const BatchOptions& options,
                             const std::function<bool(const Variant&)>& make,
                             const std::function<void(const Variant&)>& verify) {
  if (options.shard >= options.shards) {
    throw InputError(
        fmt::format("there is no shard {} of {}: they count from 0", options.shard, options.shards));
  }
  const size_t threads = options.jobs > 0 ? options.jobs : usable_cores();
  std::vector<Task> tasks = plan_all(loader, manifest, threads);
  const std::vector<Task*> hand = deal(tasks, options);

  std::mutex mutex;
  size_t done = 0;
  parallel_for(hand.size(), threads, [&](size_t index) {
    Task& task = *hand[index];
    task.attempt([&] { task.compiled = make(*task.variant); });
    const std::scoped_lock lock(mutex);
    if (options.progress) options.progress(++done, hand.size());
  });

  BatchReport report{.errors = manifest.errors};
  for (Task* task : hand) {
    if (verify && task->error.empty()) task->attempt([&] { verify(*task->variant); });
    if (task->error.empty()) ++(task->compiled ? report.compiled : report.cached);
  }
  for (const Task& task : tasks) {
    if (!task.error.empty()) report.errors.push_back(task.error);
  }
  report.failed = report.errors.size();
  report.kernels = report.compiled + report.cached + report.failed;
  return report;
}

}  // namespace jit
