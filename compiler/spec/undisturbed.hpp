#pragma once

#include <cstdint>

namespace jit {

// Holds off another thread's fork or exit until the scope ends. While one of those is under way, a thread
// stops on entering such a scope, and for an exit also on leaving it.
//
// A fork would leave the child with locks whose holders are gone, ours and the compilers'. An exit would
// destroy the compilers' globals, and ours, while they are in use.
class Undisturbed {
 public:
  // `exit` holds off both. Scopes nest, but within one for `exit` a thread must not wait for another.
  enum By : std::uint8_t { fork, exit };

  explicit Undisturbed(By event);
  ~Undisturbed();
  Undisturbed(const Undisturbed&) = delete;
  Undisturbed& operator=(const Undisturbed&) = delete;

 private:
  By event_;
};

// Waits for the other threads' scopes, and keeps them out of new ones. `exit` does this by itself; it is for
// an interpreter, which shuts down earlier.
void prepare_for_exit();

}  // namespace jit
