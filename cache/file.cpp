#include "cache/file.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <fmt/format.h>
#include <unistd.h>

#include <memory>
#include <random>
#include <system_error>

namespace jit::cache {

// O_NONBLOCK, or a FIFO in a file's place would hang the caller.
constexpr int kOpenFlags = O_CLOEXEC | O_NONBLOCK;

File::File(const std::filesystem::path& path, int flags)
    : path_(path), fd_(::open(path.c_str(), flags | kOpenFlags)) {}

File::File(const File& folder, const std::string& name, int flags)
    : path_(folder.path_ / name), fd_(::openat(folder.fd_, name.c_str(), flags | kOpenFlags, 0644)) {
  // Whatever the umask: other users read and copy what one user has built.
  if (fd_ >= 0 && (flags & O_CREAT)) ::fchmod(fd_, 0644);
}

File& File::operator=(File&& other) noexcept {
  std::swap(path_, other.path_);
  std::swap(fd_, other.fd_);
  return *this;
}

File::~File() {
  if (fd_ >= 0) ::close(fd_);
}

struct stat File::status() const {
  struct stat status;
  if (::fstat(fd_, &status) != 0) fail("examine");
  return status;
}

std::vector<std::string> File::names() const {
  File own(*this, ".", O_RDONLY);  // The stream takes over a descriptor and its position.
  const std::unique_ptr<DIR, int (*)(DIR*)> stream(own ? ::fdopendir(own.fd_) : nullptr, ::closedir);
  if (!stream) fail("list");
  own.fd_ = -1;
  std::vector<std::string> names;
  while (const dirent* item = ::readdir(stream.get())) names.emplace_back(item->d_name);
  return names;
}

std::string File::read(std::uint64_t offset, std::size_t size) const {
  std::string bytes(size, '\0');
  std::size_t done = 0;
  while (done < size) {
    const ssize_t count = ::pread(fd_, bytes.data() + done, size - done, static_cast<off_t>(offset + done));
    if (count == 0) break;
    if (count < 0 && errno != EINTR) fail("read");
    if (count > 0) done += static_cast<std::size_t>(count);
  }
  bytes.resize(done);
  return bytes;
}

void File::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::write(fd_, bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) fail("write");
    if (count > 0) bytes.remove_prefix(static_cast<std::size_t>(count));
  }
}

void File::close() {
  if (::close(std::exchange(fd_, -1)) != 0) fail("write");  // NFS may report a full disk only now.
}

void File::fail(std::string_view action) const {
  const int error = errno;
  throw std::system_error(error, std::generic_category(),
                          fmt::format("cannot {} {}", action, path_.string()));
}

// A random name, since process ids repeat across containers and hosts that share a folder.
Draft::Draft(const File& folder, const std::string& name)
    : folder_(folder),
      name_(name),
      temporary_(fmt::format("{}-{:08x}.tmp", name, std::random_device()())),
      file_(folder, temporary_, O_WRONLY | O_CREAT | O_EXCL) {
  if (!file_) folder.fail("write in");
}

Draft::~Draft() {
  if (!temporary_.empty()) ::unlinkat(folder_.fd(), temporary_.c_str(), 0);
}

// No fsync: a file torn by a power cut fails its checksum.
void Draft::commit() {
  file_.close();
  if (::renameat(folder_.fd(), temporary_.c_str(), folder_.fd(), name_.c_str()) != 0) file_.fail("rename");
  temporary_.clear();
}

}  // namespace jit::cache
