#include "cache/lock.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <thread>

namespace jit::cache {
namespace {

bool still_named(const File& file, const File& folder, const std::string& name) {
  struct stat opened, named;
  return ::fstat(file.fd(), &opened) == 0 && ::fstatat(folder.fd(), name.c_str(), &named, 0) == 0 &&
         opened.st_ino == named.st_ino;
}

}  // namespace

// Polls, because only a signal can end a blocking flock and a library owns none.
Lock::Lock(const File& folder, std::string name, std::chrono::milliseconds wait)
    : folder_(folder), name_(std::move(name)) {
  const auto deadline = std::chrono::steady_clock::now() + wait;
  while (!timed_out_) {
    File file(folder_, name_, O_RDWR | O_CREAT | O_NOFOLLOW);
    if (!file) return;
    const bool locked = ::flock(file.fd(), LOCK_EX | LOCK_NB) == 0;
    if (!locked && errno != EWOULDBLOCK) return;
    // The last holder may have unlinked the file since it was opened, and a lock on that excludes nobody.
    if (locked && still_named(file, folder_, name_)) {
      file_ = std::move(file);
      return;
    }
    timed_out_ = std::chrono::steady_clock::now() >= deadline;
    if (!timed_out_) std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

// A child forked meanwhile shares the lock and keeps it past our close, but on a file that has no name.
Lock::~Lock() {
  if (held()) ::unlinkat(folder_.fd(), name_.c_str(), 0);
}

}  // namespace jit::cache
