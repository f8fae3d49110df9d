#pragma once

#include <chrono>

#include "cache/file.hpp"

namespace jit::cache {

// An flock on a file that exists only while it is held. It excludes threads as well as processes, and the
// kernel frees it when its holder dies. It only saves work: whoever does not get it may go on without.
class Lock {
 public:
  Lock(const File& folder, std::string name, std::chrono::milliseconds wait);
  ~Lock();

  bool held() const { return static_cast<bool>(file_); }
  bool timed_out() const { return timed_out_; }

 private:
  const File& folder_;
  std::string name_;
  File file_;
  bool timed_out_ = false;
};

}  // namespace jit::cache
