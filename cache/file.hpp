#pragma once

#include <sys/stat.h>

#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace jit::cache {

// An open file or folder. Names are resolved against the descriptor, never the path, so a folder that has
// been checked cannot be swapped for another. Failures other than opening throw std::system_error.
class File {
 public:
  File() = default;
  File(const std::filesystem::path& path, int flags);
  File(const File& folder, const std::string& name, int flags);
  File(File&& other) noexcept { *this = std::move(other); }
  File& operator=(File&& other) noexcept;
  ~File();

  explicit operator bool() const { return fd_ >= 0; }
  int fd() const { return fd_; }
  const std::filesystem::path& path() const { return path_; }

  struct stat status() const;
  std::vector<std::string> names() const;
  std::string read(std::uint64_t offset, std::size_t size) const;  // Shorter where the file ends.
  void write(std::string_view bytes) const;
  void close();

  // Throws for the current errno.
  [[noreturn]] void fail(std::string_view action) const;

 private:
  std::filesystem::path path_;
  int fd_ = -1;
};

// A file written aside, as NAME-RANDOM.tmp. It takes its name on commit and is removed otherwise.
class Draft {
 public:
  Draft(const File& folder, const std::string& name);
  ~Draft();

  void write(std::string_view bytes) const { file_.write(bytes); }
  void commit();

 private:
  const File& folder_;
  std::string name_;
  std::string temporary_;
  File file_;
};

}  // namespace jit::cache
