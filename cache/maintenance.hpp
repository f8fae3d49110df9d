#pragma once

#include "cache/store.hpp"

// Looking after a cache directory. These see what a Store with that directory sees, are safe beside running
// stores, and take an absent directory for an empty one. Trouble with the disk throws std::runtime_error.
namespace jit::cache {

struct Listing {
  std::string key;
  std::filesystem::path path;
  std::uint64_t bytes = 0;
  std::chrono::system_clock::time_point used;
  bool intact = false;  // False if damaged or of a newer format.
  std::map<std::string, std::string> notes;
};

// Reads and checks every entry. Sorted by key.
std::vector<Listing> list(const std::filesystem::path& directory);

struct Stats {
  std::uint64_t entries = 0;
  std::uint64_t bytes = 0;
  std::vector<std::filesystem::path> untrusted;  // Folders that are neither counted nor used.
};

// Reads no entry.
Stats stats(const std::filesystem::path& directory);

struct Verified {
  std::uint64_t intact = 0;
  std::vector<std::filesystem::path> damaged;  // Or of a newer format, or pinned and gone.
};

Verified verify(const std::filesystem::path& directory);

// Replaces this user's entry by what `make` returns. Callers take turns, so `make` can build on the old one.
void rewrite(const std::filesystem::path& directory, const std::string& key,
             const std::function<Entry()>& make);

struct Limits {
  std::optional<std::uint64_t> max_bytes = {};
  std::optional<std::chrono::seconds> max_age = {};  // Since last use.
};

struct Collected {
  std::uint64_t removed = 0;
  std::uint64_t removed_bytes = 0;
  std::uint64_t kept = 0;
  std::uint64_t kept_bytes = 0;
  std::uint64_t leftovers = 0;  // Abandoned temporaries and locks, also removed.
};

// Removes this user's entries, least recently used first, until the rest are within the limits. Pinned
// entries stay.
Collected gc(const std::filesystem::path& directory, const Limits& limits);

}  // namespace jit::cache
