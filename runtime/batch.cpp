#include "runtime/batch.hpp"

#include <algorithm>
#include <mutex>
#include <set>

#include "compiler/planner.hpp"
#include "runtime/parallel.hpp"

namespace jit {

BatchReport for_each_variant(const Loader& loader, const Manifest& manifest, const BatchOptions& options,
                             const std::function<bool(const Variant&)>& make) {
  std::vector<std::pair<const Manifest::Item*, RowRange>> tasks;
  for (const Manifest::Item& item : manifest.items) {
    for (const RowRange rows : variants_of(item.spec, loader.target())) tasks.emplace_back(&item, rows);
  }

  BatchReport report{.errors = manifest.errors};
  std::mutex mutex;
  std::set<std::string> keys;  // Neighbouring ranges, and other specs, often come to the same binary.
  size_t done = 0;
  parallel_for(tasks.size(), options.jobs > 0 ? options.jobs : usable_cores(), [&](size_t index) {
    const auto& [item, rows] = tasks[index];
    std::unique_lock lock(mutex, std::defer_lock);
    try {
      const Variant variant = loader.variant(item->spec, rows);
      lock.lock();
      if (keys.insert(variant.key).second) {
        lock.unlock();
        const bool compiled = make(variant);
        lock.lock();
        ++(compiled ? report.compiled : report.cached);
      }
    } catch (const std::exception& error) {
      if (!lock) lock.lock();
      report.errors.push_back(item->place + ": " + error.what());
    }
    if (options.progress) options.progress(++done, tasks.size());
  });

  std::sort(report.errors.begin() + std::ssize(manifest.errors), report.errors.end());
  report.failed = report.errors.size();
  report.kernels = report.compiled + report.cached + report.failed;
  return report;
}

}  // namespace jit
