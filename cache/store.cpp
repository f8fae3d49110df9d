#include "cache/store.hpp"

#include <fmt/format.h>

#include <array>
#include <atomic>

#include "cache/entry.hpp"
#include "cache/eviction.hpp"
#include "cache/folder.hpp"
#include "cache/lock.hpp"
#include "cache/redis.hpp"
#include "cache/trust.hpp"

namespace jit::cache {

// Between calls a store holds no descriptor and no mutex. That makes it safe across fork, and lets its
// folders appear, vanish or be replaced while it runs.
struct Store::Tiers {
  enum Trouble { kDisk, kLayer, kLock, kSize, kRemote, kTroubles };

  Options options;
  std::optional<Redis> redis;
  std::array<std::atomic<bool>, kTroubles> warned{};

  void warn(Trouble trouble, const std::string& message) {
    if (!warned[trouble].exchange(true) && options.warn) options.warn(message);
  }

  // Runs one step of a lookup; if it fails, the lookup goes on without it.
  template <class Step>
  auto attempt(Trouble trouble, const Step& step) -> decltype(step()) {
    try {
      return step();
    } catch (const std::runtime_error& error) {
      warn(trouble,
           fmt::format("{}{}", trouble == kDisk ? "the disk cache is not kept up: " : "", error.what()));
      return decltype(step())();
    }
  }

  std::optional<Entry> from_directory(const std::string& key) {
    if (options.directory.empty()) return {};
    // The usual hit, which needs no listing of the directory.
    if (const File own = own_folder(options.directory)) {
      if (auto entry = read_entry(own, key, Access::use)) return entry;
    }
    return read_entry(open_folders(options.directory, Role::directory).trusted, key, Access::use);
  }

  std::optional<Entry> from_layer(const std::filesystem::path& layer, const std::string& key) {
    const Folders folders = open_folders(layer, Role::layer);
    auto entry = read_entry(folders.trusted, key, Access::use);
    if (!entry && !folders.refused.empty()) {
      warn(kLayer, fmt::format("ignoring {}: it is unreadable, or others could have written it",
                               folders.refused[0].string()));
    }
    return entry;
  }

  std::optional<Entry> from_disk(const std::string& key) {
    require_key(key);
    if (auto entry = attempt(kDisk, [&] { return from_directory(key); })) return entry;
    for (const auto& layer : options.layers) {
      if (auto entry = attempt(kLayer, [&] { return from_layer(layer, key); })) return entry;
    }
    return {};
  }

  std::optional<Entry> from_remote(const std::string& key, Reach reach) {
    if (!redis || reach != Reach::fleet) return {};
    const std::string bytes = attempt(kRemote, [&] { return redis->get(key); });
    auto entry = decode(bytes, key);
    if (entry) to_disk(key, bytes);
    return entry;
  }

  void to_disk(const std::string& key, std::string_view bytes) {
    if (options.directory.empty()) return;
    attempt(kDisk, [&] {
      const File folder = make_own_folder(options.directory);
      write_entry(folder, key, bytes);
      charge(folder, bytes.size(), options.max_bytes);
    });
  }
};

Store::Store(Options options) : tiers_(std::make_shared<Tiers>()) {
  if (!options.remote.empty()) tiers_->redis.emplace(options.remote, options.remote_wait);
  // The program may change its working directory later.
  if (!options.directory.empty()) options.directory = std::filesystem::absolute(options.directory);
  std::erase(options.layers, std::filesystem::path());
  for (auto& layer : options.layers) layer = std::filesystem::absolute(layer);
  tiers_->options = std::move(options);
}

std::optional<Entry> Store::find(const std::string& key, Reach reach) {
  if (auto entry = tiers_->from_disk(key)) return entry;
  return tiers_->from_remote(key, reach);
}

Entry Store::find_or_make(const std::string& key, Reach reach, const std::function<Entry()>& make) {
  Tiers& tiers = *tiers_;
  if (auto entry = tiers.from_disk(key)) return std::move(*entry);

  const std::filesystem::path& directory = tiers.options.directory;
  const File folder =
      directory.empty() ? File() : tiers.attempt(Tiers::kDisk, [&] { return make_own_folder(directory); });
  std::optional<Lock> lock;
  if (folder) lock.emplace(folder, lock_name(key), tiers.options.lock_wait);
  if (lock && lock->timed_out()) {
    tiers.warn(Tiers::kLock,
               fmt::format("gave up after {} ms on the holder of {}", tiers.options.lock_wait.count(),
                           (folder.path() / lock_name(key)).string()));
  }
  if (auto entry = find(key, reach)) return std::move(*entry);

  // The caller gets the entry as made, never read back: the rename can fail, and NFS can hide the file.
  Entry entry = make();
  const std::string bytes = encode(key, entry);
  if (bytes.size() > kMaxEntryBytes) {
    tiers.warn(Tiers::kSize, fmt::format("{} is not cached: it is over {} MiB", key, kMaxEntryBytes >> 20));
    return entry;
  }
  tiers.to_disk(key, bytes);
  lock.reset();  // Waiters need not wait for the network too.
  if (tiers.redis && reach == Reach::fleet)
    tiers.attempt(Tiers::kRemote, [&] { tiers.redis->set(key, bytes); });
  return entry;
}

}  // namespace jit::cache
