#include "runtime/loading/record.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <mutex>
#include <set>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <jit/error.hpp>

#include "cache/lock.hpp"
#include "compiler/spec/listing.hpp"
#include "runtime/loading/say.hpp"

namespace jit {
namespace {

namespace fs = std::filesystem;
using listing::kBetween;
using listing::kTail;

// Up to here each new spec rewrites the file, which therefore does not depend on which rank came first.
constexpr size_t kAlwaysSorted = 256;
constexpr size_t kLongestSpec = 64 << 10;

template <class Specs>
std::string listed(const Specs& specs) {
  return fmt::format("{}{}", listing::kHead, fmt::join(specs, kBetween));
}

}  // namespace

std::string manifest_text(const std::vector<std::string>& specs) { return listed(specs).append(kTail); }

// A long file ends in spaces, over which further specs are written. When those run out it is rewritten with
// half as many as it has text. So the file never grows in place, where a full disk would tear it.
class Recorder::Recording {
 public:
  // The path is resolved once: the program may change its working directory, and a rename would replace a
  // link.
  explicit Recording(const fs::path& file) : path_(fs::weakly_canonical(fs::absolute(file))) {
    if (!fs::is_directory(path_.parent_path()))
      throw Error(path_.parent_path().string() + " is not a folder");
    const cache::File folder = open_folder();
    const cache::Lock lock = take_lock(folder);
    catch_up();
  }

  void add(const std::string& spec) {
    const std::scoped_lock own_turn(mutex_);
    if (failed_ || specs_.contains(spec)) return;
    try {
      merge(spec);
    } catch (const std::runtime_error& error) {
      failed_ = true;
      say(fmt::format("no longer recording to {}: {}", path_.string(), error.what()));
    }
  }

 private:
  // Each rewrite changes the size, so it does no harm that inode numbers come again.
  using Version = std::pair<ino_t, size_t>;
  static Version version_of(const cache::File& file) {
    const struct stat status = file.status();
    return {status.st_ino, status.st_size};
  }

  cache::File open_folder() const {
    cache::File folder(path_.parent_path(), O_PATH | O_DIRECTORY);
    if (!folder) folder.fail("open");
    return folder;
  }

  cache::Lock take_lock(const cache::File& folder) const {
    return {folder, path_.filename().string() + ".kernjit-lock", std::chrono::seconds(30)};
  }

  void merge(const std::string& spec) {
    const cache::File folder = open_folder();
    // Unlike a cache entry, a merge without the lock could lose another rank's spec.
    const cache::Lock lock = take_lock(folder);
    if (lock.timed_out()) throw Error("another process keeps it locked");
    if (!lock.held()) folder.fail("take a lock in");

    catch_up();
    if (!specs_.insert(spec).second) return;
    if (!append(std::string(kBetween) + spec)) rewrite(folder);
  }

  // Reads what others have written since the last time.
  void catch_up() {
    if (fs::exists(path_) && !fs::is_regular_file(path_))
      throw Error(path_.string() + " is not a regular file");
    const cache::File file(path_, O_RDONLY);
    if (!file && errno != ENOENT) file.fail("read");
    if (!file || version_of(file) != version_) return read_all(file);
    while (room_ != 0 && file.read(end_, kBetween.size()) == kBetween) {
      const std::string text = file.read(end_ + kBetween.size(), kLongestSpec);
      std::string spec = text.substr(0, text.find_first_of(" \n"));  // A canonical spec has neither.
      if (spec.ends_with(',')) spec.pop_back();
      advance(kBetween.size() + spec.size());
      specs_.insert(std::move(spec));
    }
  }

  void read_all(const cache::File& file) {
    specs_.clear();
    version_ = file ? version_of(file) : Version();
    room_ = 0;
    if (version_.second == 0) return;
    const Manifest manifest = Manifest::read(path_);
    if (!manifest.errors.empty()) throw Error(manifest.errors.front());
    for (const Manifest::Item& item : manifest.items) specs_.insert(item.spec.canonical());

    const std::string text = file.read(0, version_.second);
    if (const auto lines = listing::specs_in(text)) {
      end_ = lines->back().data() + lines->back().size() - text.data();
      room_ = text.size() - kTail.size() - end_;
    }
  }

  void advance(size_t bytes) {
    end_ += bytes;
    room_ -= std::min(room_, bytes);
  }

  bool append(const std::string& text) {
    if (text.size() > room_) return false;
    cache::File file(path_, O_WRONLY);
    if (!file) return false;  // Another user's file can still be replaced.
    if (::lseek(file.fd(), static_cast<off_t>(end_), SEEK_SET) < 0) file.fail("write");
    file.write(text);
    file.close();
    advance(text.size());
    return true;
  }

  void rewrite(const cache::File& folder) {
    std::string text = listed(specs_);
    end_ = text.size();
    room_ = specs_.size() > kAlwaysSorted ? end_ / 2 : 0;
    cache::Draft draft(folder, path_.filename());
    draft.write(text.append(room_, ' ').append(kTail));
    draft.commit();
    version_ = version_of(cache::File(path_, O_PATH));
  }

  const fs::path path_;
  std::mutex mutex_;
  bool failed_ = false;
  std::set<std::string> specs_;  // All that the file held when last seen, in canonical form.
  Version version_;
  size_t end_ = 0, room_ = 0;  // Where the last spec ends, and how many spaces follow.
};

Recorder::Recorder(const fs::path& file) try : recording_(std::make_shared<Recording>(file)) {
} catch (const std::runtime_error& error) {
  throw InputError(fmt::format("KERNJIT_RECORD must name a new file or a manifest: {}", error.what()));
}

void Recorder::add(const Spec& spec) { recording_->add(spec.canonical()); }

}  // namespace jit
