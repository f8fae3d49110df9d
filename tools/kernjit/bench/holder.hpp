#pragma once

#include <memory>

#include "tools/kernjit/bench/gpu.hpp"

namespace jit::tools {

// Occupies some SMs from another stream for as long as it lives, as a collective does, or for about a second.
// Allocating memory or loading a kernel meanwhile may wait for it.
class Holder {
 public:
  Holder(Gpu& gpu, int sms);
  Holder(const Holder&) = delete;
  Holder& operator=(const Holder&) = delete;
  ~Holder();

  // Whether the second has passed.
  bool gave_up() const { return state_->gave_up != 0; }

 private:
  volatile bench::Hold* state_ = nullptr;
  Stream stream_ = nullptr;
};

}  // namespace jit::tools
