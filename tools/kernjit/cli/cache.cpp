#include <charconv>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "cache/maintenance.hpp"
#include "runtime/loading/bundles.hpp"
#include "runtime/loading/options.hpp"
#include "tools/kernjit/cli/commands.hpp"

namespace jit::tools {
namespace {

using Json = nlohmann::json;
using std::chrono::seconds;

constexpr std::pair<std::string_view, int> kAgeUnits[] = {{"d", 86400}, {"h", 3600}, {"m", 60}, {"s", 1}};

seconds parse_age(const std::string& text) {
  double number = -1;
  const char* rest = std::from_chars(text.data(), text.data() + text.size(), number).ptr;
  for (const auto& [unit, length] : kAgeUnits) {
    if (rest == unit && number >= 0 && number < 1e9) return seconds(static_cast<long>(number * length));
  }
  throw InputError(fmt::format("--max-age is \"{}\": expected an age such as 90s, 45m, 12h or 30d", text));
}

std::string age_text(seconds age) {
  for (const auto& [unit, length] : kAgeUnits) {
    if (age.count() >= length) return fmt::format("{}{} ago", age.count() / length, unit);
  }
  return "just now";
}

std::string size_text(std::uint64_t bytes) {
  constexpr std::string_view kUnits[] = {"B", "KiB", "MiB", "GiB", "TiB"};
  auto size = static_cast<double>(bytes);
  size_t unit = 0;
  for (; size >= 1024 && unit + 1 < std::size(kUnits); ++unit) size /= 1024;
  return fmt::format("{:.{}f} {}", size, unit == 0 ? 0 : 1, kUnits[unit]);
}

std::string entries_text(std::uint64_t count) {
  return fmt::format("{} {}", count, count == 1 ? "entry" : "entries");
}

// Paths need not be UTF-8.
void print(const Json& report) {
  fmt::print("{}\n", report.dump(-1, ' ', false, Json::error_handler_t::replace));
}

const std::filesystem::path& directory(const Options& options) {
  if (options.cache_dir.empty()) throw InputError("there is no cache folder: set KERNJIT_CACHE_DIR or HOME");
  if (std::filesystem::exists(options.cache_dir) && !std::filesystem::is_directory(options.cache_dir)) {
    throw InputError(fmt::format("the cache {} is not a folder", options.cache_dir.string()));
  }
  return options.cache_dir;
}

template <class Step>
size_t with_bundle(const Step& step) try {
  return step();
} catch (const std::invalid_argument& error) {
  throw InputError(error.what());
}

}  // namespace

int CacheListCommand::operator()(const Options& options) const {
  const auto now = std::chrono::system_clock::now();
  Json entries = Json::array();
  for (cache::Listing& entry : cache::list(directory(options))) {
    const auto age = std::chrono::duration_cast<seconds>(now - entry.used);
    if (json) {
      Json& item = entries.emplace_back(entry.notes);
      item.update({{"key", entry.key},
                   {"path", entry.path.string()},
                   {"bytes", entry.bytes},
                   {"age_seconds", age.count()},
                   {"intact", entry.intact}});
    } else {
      fmt::print("{:<44} {:>10} {:>9}  {}\n", entry.key, size_text(entry.bytes), age_text(age),
                 entry.intact ? entry.notes["op"] + ": " + entry.notes["plan"] : "damaged");
    }
  }
  if (json) print({{"entries", entries}});
  return 0;
}

int CacheStatsCommand::operator()(const Options& options) const {
  const cache::Stats stats = cache::stats(directory(options));
  const std::vector<std::string> untrusted(stats.untrusted.begin(), stats.untrusted.end());
  if (json) {
    print({{"directory", options.cache_dir.string()},
           {"entries", stats.entries},
           {"bytes", stats.bytes},
           {"max_bytes", options.cache_max_bytes},
           {"untrusted", untrusted}});
    return 0;
  }
  fmt::print("directory  {}\nentries    {}\nsize       {} of {}\n", options.cache_dir.string(), stats.entries,
             size_text(stats.bytes), size_text(options.cache_max_bytes));
  for (const std::string& folder : untrusted) {
    fmt::print("untrusted  {} (not used: it is unreadable, or others could have written it)\n", folder);
  }
  return 0;
}

int CacheVerifyCommand::operator()(const Options& options) const {
  const cache::Verified verified = cache::verify(directory(options));
  const std::vector<std::string> damaged(verified.damaged.begin(), verified.damaged.end());
  if (json) {
    print({{"intact", verified.intact}, {"damaged", damaged}});
  } else {
    for (const std::string& path : damaged) fmt::print("damaged, lost or of a newer format: {}\n", path);
    fmt::print("{} intact, {} damaged\n", verified.intact, damaged.size());
  }
  return damaged.empty() ? 0 : kFailed;
}

int CacheGcCommand::operator()(const Options& options) const {
  cache::Limits limits{.max_bytes = max_size ? parse_size("--max-size", *max_size) : options.cache_max_bytes};
  if (max_age) limits.max_age = parse_age(*max_age);
  const cache::Collected result = cache::gc(directory(options), limits);
  if (json) {
    print({{"removed", result.removed},
           {"removed_bytes", result.removed_bytes},
           {"kept", result.kept},
           {"kept_bytes", result.kept_bytes},
           {"leftovers", result.leftovers}});
  } else {
    fmt::print("removed {} ({}), kept {} ({})\n", entries_text(result.removed),
               size_text(result.removed_bytes), result.kept, size_text(result.kept_bytes));
  }
  return 0;
}

int CacheExportCommand::operator()(const Options& options) const {
  const size_t count =
      with_bundle([&] { return export_kernels(directory(options), bundle, options.tuning); });
  const std::uint64_t bytes = std::filesystem::file_size(bundle);
  if (json) {
    print({{"entries", count}, {"bytes", bytes}});
  } else {
    fmt::print("exported {} to {} ({})\n", entries_text(count), bundle.string(), size_text(bytes));
  }
  return 0;
}

int CacheImportCommand::operator()(const Options& options) const {
  size_t count = 0;
  for (const auto& bundle : bundles) {
    count += with_bundle([&] { return import_kernels(directory(options), bundle); });
  }
  if (const std::uint64_t bytes = cache::stats(options.cache_dir).bytes; bytes > options.cache_max_bytes) {
    fmt::print(stderr,
               "kernjit: the cache now holds {}, and the next compile evicts down to {}: raise "
               "KERNJIT_CACHE_MAX_SIZE\n",
               size_text(bytes), size_text(options.cache_max_bytes));
  }
  if (json) {
    print({{"entries", count}});
  } else {
    fmt::print("imported {} into {}\n", entries_text(count), options.cache_dir.string());
  }
  return 0;
}

}  // namespace jit::tools
