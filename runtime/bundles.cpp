#include "runtime/bundles.hpp"

#include <set>

#include <fmt/format.h>

#include "cache/bundle.hpp"
#include "cache/maintenance.hpp"
#include "compiler/words.hpp"

namespace jit {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTuningKey = "00000000000000000000000000000000.tuning";

cache::Entry entry_of(const Tuning& tuning) {
  return {{{"op", "tuning"}, {"plan", fmt::format("{} chosen", tuning.size())}}, tuning.json()};
}

Tuning kept_in(cache::Options place) try {
  const auto entry = cache::Store(std::move(place)).find(kTuningKey, cache::Reach::host);
  return entry ? Tuning::parse(entry->payload, "") : Tuning();
} catch (const InputError&) {
  return {};  // A later release shares this cache. As with any entry, that is a miss.
}

}  // namespace

size_t export_kernels(const fs::path& directory, const fs::path& bundle, const fs::path& tuning) {
  std::optional<cache::Record> carried;
  if (!tuning.empty()) carried = {kTuningKey, entry_of(Tuning::read(tuning))};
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

  if (carried.size() == 0 && kept_in({.directory = directory}).size() == 0) return count;
  cache::rewrite(directory, kTuningKey, [&] {
    // An old choice would lead past the binary that this bundle has for its spec.
    Tuning old = kept_in({.directory = directory});
    for (const auto& [hash, target] : specs) old.forget(hash, target);
    carried.fill_from(std::move(old));
    return entry_of(carried);
  });
  return count;
}

Tuning tuning_for(const Options& options) {
  if (!options.tuning.empty()) return Tuning::read(options.tuning);
  Tuning tuning = kept_in({.directory = options.cache_dir});
  for (const fs::path& layer : options.cache_layers) tuning.fill_from(kept_in({.layers = {layer}}));
  return tuning;
}

}  // namespace jit
