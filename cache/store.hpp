#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace jit::cache {

struct Entry {
  std::map<std::string, std::string> notes;  // What the payload is and what made it, for listings.
  std::string payload;

  bool operator==(const Entry&) const = default;
};

struct Options {
  std::filesystem::path directory;            // Empty: nothing is written.
  std::vector<std::filesystem::path> layers;  // Read-only folders, searched after `directory`.
  std::string remote;                         // redis://[[user]:password@]host[:port][/db], or empty.
  std::uint64_t max_bytes = std::uint64_t{4} << 30;
  std::function<void(const std::string&)> warn;  // Called on the thread that met the trouble.
  std::chrono::milliseconds lock_wait{30'000};   // For another's `make`, before calling one's own.
  std::chrono::milliseconds remote_wait{2'000};  // For a slow remote, in all, before going on without it.
};

// Whether an entry may come from, and go to, the remote tier.
enum class Reach : std::uint8_t { host, fleet };

// Bytes by key, shared between threads and processes. A key is 32 hex digits and a tag of lower-case
// letters, digits, '.' and '_'. Trouble with a disk or the remote is a miss and one warning, never an error.
class Store {
 public:
  // Touches neither disk nor network. Throws std::invalid_argument for a malformed `remote`.
  explicit Store(Options options);

  std::optional<Entry> find(const std::string& key, Reach reach);

  // Of all who miss together one calls `make`, and the others wait for its entry.
  Entry find_or_make(const std::string& key, Reach reach, const std::function<Entry()>& make);

 private:
  struct Tiers;
  std::shared_ptr<Tiers> tiers_;
};

}  // namespace jit::cache
