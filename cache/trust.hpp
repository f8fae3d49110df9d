#pragma once

#include "cache/file.hpp"

// Entries are code, so who could have written them matters. A cache directory holds one folder for each user
// who writes to it, user-UID, and only the folders handed out here are ever read or written.
namespace jit::cache {

std::string own_name();

// This user's folder, made if need be. Throws std::runtime_error unless this user alone can write it.
File make_own_folder(const std::filesystem::path& directory);

// The same for reading: it makes nothing, and is not open if the folder is absent or untrusted.
File own_folder(const std::filesystem::path& directory);

// A cache directory may have been planted by anyone. Naming a layer vouches for its owner.
enum class Role : std::uint8_t { directory, layer };

struct Folders {
  std::vector<File> trusted;
  std::vector<std::filesystem::path> refused;
};

// None for an absent directory; an absent layer throws, as does whatever cannot be listed.
Folders open_folders(const std::filesystem::path& path, Role role);

}  // namespace jit::cache
