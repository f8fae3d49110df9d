#include "runtime/record.hpp"

#include <fcntl.h>

#include <algorithm>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <jit/error.hpp>

#include "cache/lock.hpp"

namespace jit {

namespace fs = std::filesystem;

std::string manifest_text(const std::vector<std::string>& specs) {
  return fmt::format("{{\"kernels\": [\n  {}\n]}}\n", fmt::join(specs, ",\n  "));
}

// The path is resolved once: the program may change its working directory, and a rename would replace a link.
Recorder::Recorder(const fs::path& file) try : file_(fs::weakly_canonical(fs::absolute(file))) {
  if (!fs::is_directory(file_.parent_path())) throw Error(file_.parent_path().string() + " is not a folder");
  read();
} catch (const std::runtime_error& error) {
  throw InputError(fmt::format("KERNJIT_RECORD must name a new file or a manifest: {}", error.what()));
}

std::vector<std::string> Recorder::read() const {
  if (!fs::exists(file_)) return {};
  if (!fs::is_regular_file(file_)) throw Error(file_.string() + " is not a regular file");
  if (fs::is_empty(file_)) return {};
  const Manifest manifest = Manifest::read(file_);
  if (!manifest.errors.empty()) throw Error(manifest.errors.front());
  std::vector<std::string> specs;
  specs.reserve(manifest.items.size());
  for (const Manifest::Item& item : manifest.items) specs.push_back(item.spec.canonical());
  return specs;
}

void Recorder::merge(const Spec& spec) const {
  const cache::File folder(file_.parent_path(), O_PATH | O_DIRECTORY);
  if (!folder) folder.fail("open");
  const std::string name = file_.filename();
  // Unlike a cache entry, a merge without the lock could lose another rank's spec.
  const cache::Lock lock(folder, name + ".kernjit-lock", std::chrono::seconds(30));
  if (lock.timed_out()) throw Error("another process keeps it locked");
  if (!lock.held()) folder.fail("take a lock in");

  std::vector<std::string> specs = read();
  if (std::ranges::count(specs, spec.canonical()) != 0) return;
  specs.push_back(spec.canonical());
  std::ranges::sort(specs);  // So that the file does not depend on which rank came first.
  cache::Draft draft(folder, name);
  draft.write(manifest_text(specs));
  draft.commit();
}

void Recorder::add(const Spec& spec) try {
  if (!failed_) merge(spec);
} catch (const std::runtime_error& error) {
  if (failed_.exchange(true)) return;
  fmt::print(stderr, "kernjit: no longer recording to {}: {}\n", file_.string(), error.what());
}

}  // namespace jit
