#include "cache/maintenance.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>

#include "cache/entry.hpp"
#include "cache/eviction.hpp"
#include "cache/folder.hpp"
#include "cache/lock.hpp"
#include "cache/trust.hpp"

namespace jit::cache {

std::vector<Listing> list(const std::filesystem::path& directory) {
  const Folders folders = open_folders(directory, Role::directory);
  std::vector<Listing> listings;
  for (const Item& item : scan(folders.trusted)) {
    if (item.kind != Item::Kind::entry) continue;
    Listing listing{item.key, item.folder->path() / item.name, item.bytes, item.used, false, {}};
    if (auto entry = read_entry(*item.folder, item.key, Access::inspect)) {
      listing.intact = true;
      listing.notes = std::move(entry->notes);
    } else if (::faccessat(item.folder->fd(), item.name.c_str(), F_OK, 0) != 0) {
      continue;  // Evicted since the scan, not damaged.
    }
    listings.push_back(std::move(listing));
  }
  std::ranges::sort(listings, {}, &Listing::key);
  return listings;
}

Stats stats(const std::filesystem::path& directory) {
  const Folders folders = open_folders(directory, Role::directory);
  Stats stats{.untrusted = folders.refused};
  for (const Item& item : scan(folders.trusted)) {
    if (item.kind != Item::Kind::entry) continue;
    ++stats.entries;
    stats.bytes += item.bytes;
  }
  return stats;
}

Verified verify(const std::filesystem::path& directory) {
  Verified verified;
  for (const Listing& listing : list(directory)) {
    if (listing.intact) {
      ++verified.intact;
    } else {
      verified.damaged.push_back(listing.path);
    }
  }
  const Folders folders = open_folders(directory, Role::directory);
  for (const Item& item : scan(folders.trusted)) {
    const std::filesystem::path entry = item.folder->path() / entry_name(item.key);
    if (item.kind == Item::Kind::pin && !exists(entry)) verified.damaged.push_back(entry);
  }
  return verified;
}

void rewrite(const std::filesystem::path& directory, const std::string& key,
             const std::function<Entry()>& make) {
  require_key(key);
  const File folder = make_own_folder(directory);
  const Lock lock(folder, lock_name(key), Options().lock_wait);
  write_entry(folder, key, encode(key, make()));
}

Collected gc(const std::filesystem::path& directory, const Limits& limits) {
  std::vector<File> folders = open_folders(directory, Role::directory).trusted;
  std::erase_if(folders, [](const File& folder) { return folder.status().st_uid != ::geteuid(); });
  return evict(folders, limits);
}

}  // namespace jit::cache
