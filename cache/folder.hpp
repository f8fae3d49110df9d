#pragma once

#include <span>

#include "cache/file.hpp"
#include "cache/store.hpp"

// The files of one user's folder: KEY.entry, KEY.lock, KEY.pin and KEY.entry-RANDOM.tmp.
namespace jit::cache {

inline std::string entry_name(const std::string& key) { return key + ".entry"; }
inline std::string lock_name(const std::string& key) { return key + ".lock"; }
// An empty file that outlasts a pinned entry, and so shows that it was lost.
inline std::string pin_name(const std::string& key) { return key + ".pin"; }

// Such an entry cannot be made again on this host, so it is never evicted.
inline bool is_pinned(std::string_view key) { return key.ends_with(".tuning"); }

// Eviction goes by access time, which an inspection must leave as it is.
enum class Access : std::uint8_t { use, inspect };

// Nothing if the entry is absent, unreadable or damaged.
std::optional<Entry> read_entry(const File& folder, const std::string& key, Access access);
std::optional<Entry> read_entry(std::span<const File> folders, const std::string& key, Access access);

void write_entry(const File& folder, const std::string& key, std::string_view bytes);

struct Item {
  enum class Kind : std::uint8_t { entry, lock, pin, temporary };

  const File* folder;
  std::string name;
  std::string key;
  Kind kind;
  std::uint64_t bytes;
  std::chrono::system_clock::time_point used;  // The later of last read and last write.
};

// The cache's own files, in no order. Whatever else lies in the folders is left out.
std::vector<Item> scan(std::span<const File> folders);

}  // namespace jit::cache
