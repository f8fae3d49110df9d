#pragma once

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>
#include <vector>

namespace jit {

// Those that this process may run on, which in a container or a batch job is not all of the host's.
inline int usable_cores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof cores, &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

// Calls `task` for each index, on this thread and up to `threads` - 1 others. After an exception no further
// task begins, and the first is thrown again when the others have ended.
template <class Task>
void parallel_for(size_t count, size_t threads, Task task) {
  std::atomic<size_t> next = 0;
  std::atomic<bool> failed = false;
  std::exception_ptr failure;
  const auto take_tasks = [&] {
    try {
      for (size_t index = next++; index < count && !failed; index = next++) task(index);
    } catch (const std::exception&) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  {
    std::vector<std::jthread> helpers;
    while (helpers.size() + 1 < std::min(threads, count)) helpers.emplace_back(take_tasks);
    take_tasks();
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace jit
