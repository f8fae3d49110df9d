#include "cache/trust.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <stdexcept>

namespace jit::cache {
namespace {

constexpr int kFolder = O_RDONLY | O_DIRECTORY;

bool is_folder_name(const std::string& name) {
  return name.size() > 5 && name.starts_with("user-") && name.find_first_not_of("0123456789", 5) == name.npos;
}

// An ACL that lets anyone else write shows in the group bits.
bool only_owner_writes(const struct stat& status) { return (status.st_mode & (S_IWGRP | S_IWOTH)) == 0; }

bool is_own(const File& folder) {
  const struct stat status = folder.status();
  return status.st_uid == ::geteuid() && only_owner_writes(status);
}

// Ownership decides, not the number in the name, which a copy made by another user keeps.
bool is_trusted(const struct stat& folder, const struct stat& parent, Role role) {
  if (!only_owner_writes(folder)) return false;
  if (folder.st_uid == ::geteuid() || folder.st_uid == 0) return true;
  return role == Role::layer && (folder.st_uid == parent.st_uid || only_owner_writes(parent));
}

}  // namespace

std::string own_name() { return "user-" + std::to_string(::geteuid()); }

File make_own_folder(const std::filesystem::path& directory) {
  if (directory.empty()) throw std::runtime_error("no cache directory is set");
  // What is made here is opened to readers whatever the umask, so that it can serve as a layer.
  const bool made_parent = std::filesystem::create_directories(directory);
  const File parent(directory, kFolder);
  if (!parent) parent.fail("open");
  if (made_parent) ::fchmod(parent.fd(), 0755);

  const bool made = ::mkdirat(parent.fd(), own_name().c_str(), 0755) == 0;
  if (!made && errno != EEXIST) parent.fail("write in");
  File folder(parent, own_name(), kFolder | O_NOFOLLOW);
  if (!folder || !is_own(folder)) {
    throw std::runtime_error(folder.path().string() +
                             " is not a folder that this user owns and alone can write");
  }
  if (made) ::fchmod(folder.fd(), 0755);
  return folder;
}

File own_folder(const std::filesystem::path& directory) {
  File folder(directory / own_name(), kFolder | O_NOFOLLOW);
  return folder && is_own(folder) ? std::move(folder) : File();
}

Folders open_folders(const std::filesystem::path& path, Role role) {
  File parent(path, kFolder);
  if (!parent && errno == ENOENT && role == Role::directory) return {};
  if (!parent) parent.fail("open");
  const struct stat status = parent.status();

  std::vector<std::string> names = parent.names();
  std::erase_if(names, [](const std::string& name) { return !is_folder_name(name); });
  std::ranges::sort(names);
  Folders folders;
  for (const std::string& name : names) {
    File folder(parent, name, kFolder | O_NOFOLLOW);
    if (folder && is_trusted(folder.status(), status, role)) {
      folders.trusted.push_back(std::move(folder));
    } else {
      folders.refused.push_back(folder.path());
    }
  }
  // A layer may name one user's folder itself.
  if (role == Role::layer && only_owner_writes(status)) folders.trusted.push_back(std::move(parent));
  return folders;
}

}  // namespace jit::cache
