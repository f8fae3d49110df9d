#include "runtime/loading/bundles.hpp"

#include <set>

#include <fmt/format.h>
#include <jit/error.hpp>

#include "cache/bundle.hpp"
#include "cache/folder.hpp"
#include "cache/maintenance.hpp"
#include "cache/trust.hpp"
#include "compiler/spec/words.hpp"
#include "runtime/loading/say.hpp"

namespace jit {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTuningKey = "00000000000000000000000000000000.tuning";

cache::Entry entry_of(const Tuning& tuning) {
  return {{{"op", "tuning"}, {"plan", fmt::format("{} chosen", tuning.size())}}, tuning.json()};
}

// The folder that once got a tuning, if any. Of the untrusted ones, only this user's own is of concern.
std::optional<fs::path> tuned_folder(const fs::path& place, cache::Role role) try {
  const cache::Folders folders = cache::open_folders(place, role);
  std::vector<fs::path> paths = {place / cache::own_name()};
  for (const cache::File& folder : folders.trusted) paths.push_back(folder.path());
  for (const fs::path& path : paths) {
    if (exists(path / cache::entry_name(kTuningKey)) || exists(path / cache::pin_name(kTuningKey)))
      return path;
  }
  return {};
} catch (const std::runtime_error&) {
  return {};  // The store warns of a place that cannot be read.
}

// A tuning that is lost costs speed, or misses, so unlike other entries it does not go in silence.
Tuning kept_in(const fs::path& place, cache::Role role = cache::Role::directory) {
  const auto folder = place.empty() ? std::nullopt : tuned_folder(place, role);
  if (!folder) return {};
  cache::Store store(role == cache::Role::layer ? cache::Options{.layers = {place}}
                                                : cache::Options{.directory = place});
  std::string cause = "it is deleted, damaged, untrusted or of a newer format";
  try {
    if (const auto entry = store.find(kTuningKey, cache::Reach::host))
      return Tuning::parse(entry->payload, "");
  } catch (const InputError& error) {
    cause = error.what();
  }
  say(fmt::format(
      "the tuning imported into {0} is lost ({1}): import its bundle again, or remove {0}/*.tuning.*",
      folder->string(), cause));
  return {};
}

// Whether `now` lacks or changes any choice of `old`.
bool departs_from(Tuning old, const Tuning& now) {
  old.fill_from(now);
  return old.json() != now.json();
}

}  // namespace

size_t export_kernels(const fs::path& directory, const fs::path& bundle, const fs::path& tuning) {
  std::optional<cache::Record> carried;
  if (!tuning.empty()) carried = {kTuningKey, entry_of(Tuning::read(tuning))};
  if (tuning.empty()) kept_in(directory);  // For its warning, should the bundle have to do without.
  return cache::export_bundle(directory, bundle, {}, carried);
}

size_t import_kernels(const fs::path& directory, const fs::path& bundle) {
  Tuning carried;
  std::set<std::pair<std::string, Target>> specs;
  const size_t count = cache::import_bundle(directory, bundle, [&](const cache::Record& record) {
    if (record.key == kTuningKey) {
      carried = Tuning::parse(record.entry.payload, fmt::format("the tuning in {}", bundle.string()));
      return false;
    }
    auto notes = record.entry.notes;
    if (const auto target = find_word(notes["target"], kTargetNames)) {
      specs.emplace(notes["hash"], static_cast<Target>(*target));
    }
    return true;
  });

  if (carried.size() == 0 && !tuned_folder(directory, cache::Role::directory)) return count;
  cache::rewrite(directory, kTuningKey, [&] {
    const Tuning old = kept_in(directory);
    // An old choice would lead past the binary that this bundle has for its spec.
    Tuning rest = old;
    for (const auto& [hash, target] : specs) rest.forget(hash, target);
    carried.fill_from(std::move(rest));
    if (departs_from(old, carried)) {
      say(
          fmt::format("{} has other plans for some specs than the tuning imported earlier, whose choices for "
                      "them are dropped",
                      bundle.string()));
    }
    return entry_of(carried);
  });
  return count;
}

Tuning tuning_for(const Options& options) {
  if (!options.tuning.empty()) return Tuning::read(options.tuning);
  Tuning tuning = kept_in(options.cache_dir);
  for (const fs::path& layer : options.cache_layers) tuning.fill_from(kept_in(layer, cache::Role::layer));
  return tuning;
}

}  // namespace jit
