#include "compiler/spec/undisturbed.hpp"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace jit {
namespace {

using namespace std::chrono_literals;

// Longer than a compile, with the wait for another process's lock before it.
constexpr auto kLongestScope = 60s;
// An exit that takes longer than this is probably joining a thread that it has stopped.
constexpr auto kLongestExit = 5s;

// Atomics and polling, since a mutex or a condition variable could itself be caught by a fork.
struct Gate {
  std::atomic<int> inside = 0;  // Threads.
  std::atomic<int> closed = 0;
};
Gate gates[2];
thread_local int depth[2];
thread_local bool closing[2];  // The thread that forks or exits is not stopped.

template <class Condition>
bool wait_until(Condition condition, std::chrono::seconds longest) {
  if (condition()) return true;
  const auto deadline = std::chrono::steady_clock::now() + longest;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(1ms);
  }
  return true;
}

int own_share(Undisturbed::By event) { return depth[event] > 0 ? 1 : 0; }

void close_gate(Undisturbed::By event) {
  Gate& gate = gates[event];
  closing[event] = true;
  ++gate.closed;
  wait_until([&] { return gate.inside == own_share(event); }, kLongestScope);
}

bool bars_this_thread(Undisturbed::By event) { return gates[event].closed > 0 && !closing[event]; }

void wait_for_gate(Undisturbed::By event) {
  const auto open = [&] { return !bars_this_thread(event); };
  if (event == Undisturbed::fork) {
    wait_until(open, kLongestScope);
  } else if (!open()) {
    wait_until([&] { return gates[event].inside == 0; }, kLongestScope);
    if (!wait_until(open, kLongestExit)) gates[event].closed = 0;
  }
}

void enter(Undisturbed::By event) {
  if (depth[event]++ > 0) return;
  for (++gates[event].inside; bars_this_thread(event); ++gates[event].inside) {
    --gates[event].inside;
    wait_for_gate(event);
  }
}

// Says whether that was the outermost scope.
bool leave(Undisturbed::By event) {
  if (--depth[event] > 0) return false;
  --gates[event].inside;
  return true;
}

void before_fork() { close_gate(Undisturbed::fork); }

void in_parent() {
  --gates[Undisturbed::fork].closed;
  closing[Undisturbed::fork] = false;
}

void in_child() {
  for (const auto event : {Undisturbed::fork, Undisturbed::exit}) {
    gates[event].inside = own_share(event);
    gates[event].closed = 0;
    closing[event] = false;
  }
}

// `exit` destroys its thread's locals first. A handler for atexit would come after the destructors of the
// globals that a compiler makes in the course of its first compile.
struct MainThreadsEnd {
  ~MainThreadsEnd() {
    if (::syscall(SYS_gettid) == ::getpid()) prepare_for_exit();
  }
};

[[maybe_unused]] const bool kInstalled = [] {
  thread_local const MainThreadsEnd end;
  return ::pthread_atfork(before_fork, in_parent, in_child) == 0;
}();

}  // namespace

Undisturbed::Undisturbed(By event) : event_(event) {
  enter(fork);
  if (event == exit) enter(exit);
}

Undisturbed::~Undisturbed() {
  if (event_ == exit && leave(exit)) wait_for_gate(exit);
  leave(fork);
}

void prepare_for_exit() { close_gate(Undisturbed::exit); }

}  // namespace jit
