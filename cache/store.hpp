#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace jit::cache {

struct Entry {
  std::map<std::string, std::string> notes;  // What the payload is and what made it, for listings.
  std::string payload;
};

struct Options {
  std::filesystem::path directory;            // Empty: nothing is written.
  std::vector<std::filesystem::path> layers;  // Read-only folders, searched after `directory`.
  std::string remote;                         // redis://[[user]:password@]host[:port][/db], or empty.
  std::uint64_t max_bytes = std::uint64_t{4} << 30;
  std::function<void(const std::string&)> warn;
};

// Whether an entry may come from, and go to, the remote tier.
enum class Reach : std::uint8_t { host, fleet };

// Bytes by key, shared between threads and processes. A key is 32 hex digits and a tag of lower-case
// letters, digits, '.' and '_'. Trouble with a disk or the remote is a miss and one warning, never an error.
class Store {
 public:
  explicit Store(Options options);

  std::optional<Entry> find(const std::string& key, Reach reach);

  // Of all who miss together one calls `make`, and the others wait for its entry.
  Entry find_or_make(const std::string& key, Reach reach, const std::function<Entry()>& make);
};

}  // namespace jit::cache
