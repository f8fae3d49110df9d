#include "cache/eviction.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "cache/folder.hpp"
#include "cache/lock.hpp"

namespace jit::cache {
namespace {

// A write takes milliseconds; the rest allows for the clocks of hosts that share a folder.
constexpr std::chrono::hours kAbandonedAfter{1};

constexpr std::uint64_t kTallyUnit = 4096;

std::uint64_t units(std::uint64_t bytes) { return (bytes + kTallyUnit - 1) / kTallyUnit; }

void remove(const Item& item) {
  if (::unlinkat(item.folder->fd(), item.name.c_str(), 0) != 0 && errno != ENOENT)
    item.folder->fail("evict from");
}

}  // namespace

Collected evict(std::span<const File> folders, const Limits& limits) {
  const auto now = std::chrono::system_clock::now();
  Collected result;
  std::vector<Item> entries;
  for (Item& item : scan(folders)) {
    if (item.kind == Item::Kind::entry) {
      result.kept_bytes += item.bytes;
      ++result.kept;
      if (!is_pinned(item.key)) entries.push_back(std::move(item));
    } else if (item.kind == Item::Kind::lock) {
      if (Lock(*item.folder, item.name, {}).held()) ++result.leftovers;  // Releasing it removes it.
    } else if (item.kind == Item::Kind::temporary && now - item.used > kAbandonedAfter) {
      remove(item);
      ++result.leftovers;
    }
  }

  std::ranges::sort(entries, {}, &Item::used);
  for (const Item& item : entries) {
    const bool too_big = limits.max_bytes && result.kept_bytes > *limits.max_bytes;
    const bool too_old =
        limits.max_age && std::chrono::floor<std::chrono::seconds>(now - item.used) >= *limits.max_age;
    if (!too_big && !too_old) break;
    remove(item);
    ++result.removed;
    result.removed_bytes += item.bytes;
    result.kept_bytes -= item.bytes;
  }
  result.kept -= result.removed;
  return result;
}

// The length of the file `tally` is the folder's size in units. Appending is atomic, so writers keep count
// without a lock, and no content can be damaged.
void charge(const File& folder, std::uint64_t bytes, std::uint64_t max_bytes) {
  const File tally(folder, "tally", O_WRONLY | O_APPEND | O_CREAT | O_NOFOLLOW);
  if (!tally) tally.fail("open");
  const auto length = [&] { return static_cast<std::uint64_t>(tally.status().st_size); };
  tally.write(std::string(units(bytes), '\0'));
  const std::uint64_t before = length();
  const bool counted = before > units(bytes);  // Not if the tally is new: the folder may be full already.
  if (counted && before <= max_bytes / kTallyUnit) return;

  // Freeing a tenth spreads the cost of a scan over the many writes that fill it again.
  const Collected result = evict({&folder, 1}, {.max_bytes = max_bytes - max_bytes / 10});
  const std::uint64_t written_meanwhile = std::max(length(), before) - before;
  if (::ftruncate(tally.fd(), static_cast<off_t>(units(result.kept_bytes) + written_meanwhile)) != 0) {
    tally.fail("write");
  }
}

}  // namespace jit::cache
