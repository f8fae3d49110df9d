#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <thread>
#include <vector>

namespace jit {

// Those that this process may run on, which in a container or a batch job is not all of the host's.
inline int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

// Calls `task` for each index, on this thread and up to `threads` - 1 others. It must not throw.
template <class Task>
void parallel_for(size_t count, size_t threads, Task task) {
  std::atomic<size_t> next = 0;
  const auto take_tasks = [&] {
    for (size_t index = next++; index < count; index = next++) task(index);
  };
  std::vector<std::jthread> helpers;
  while (helpers.size() + 1 < std::min(threads, count)) helpers.emplace_back(take_tasks);
  take_tasks();
}

}  // namespace jit
