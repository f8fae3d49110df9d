#include "runtime/loading/options.hpp"

#include <charconv>
#include <cmath>
#include <cstdlib>
#include <sstream>

#include <fmt/format.h>
#include <jit/error.hpp>
#include <jit/options.hpp>

#include "compiler/spec/words.hpp"

namespace jit {
namespace {

std::string setting(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

bool switched_on(const char* name) {
  const Words off_and_on = {"0", "1", "false", "true", "off", "on", "no", "yes"};
  const std::string value = setting(name);
  if (value.empty()) return false;
  if (const auto index = find_word(value, off_and_on)) return *index % 2 == 1;
  throw InputError(fmt::format("{} is \"{}\": {}", name, value, suggest(value, off_and_on)));
}

std::uint64_t size_cap(const char* name) {
  const std::string value = setting(name);
  if (value.empty()) return Options().cache_max_bytes;
  if (const std::uint64_t bytes = parse_size(name, value); bytes != 0) return bytes;
  throw InputError(fmt::format("{} is \"{}\": a cache of that size would keep nothing", name, value));
}

}  // namespace

std::filesystem::path default_cache_dir() {
  if (const std::filesystem::path xdg = setting("XDG_CACHE_HOME"); xdg.is_absolute()) return xdg / "kernjit";
  const std::filesystem::path home = setting("HOME");
  return home.empty() ? home : home / ".cache" / "kernjit";
}

std::uint64_t parse_size(std::string_view what, const std::string& text) {
  // Four spellings for each power: two decimal, two binary.
  const Words units = {"",   "b",   "",  "",   "k",  "kb",  "ki", "kib", "m",  "mb",
                       "mi", "mib", "g", "gb", "gi", "gib", "t",  "tb",  "ti", "tib"};
  double number = -1;
  const char* end = text.data() + text.size();
  const char* rest = std::from_chars(text.data(), end, number).ptr;
  if (const auto unit = find_word({rest, end}, units)) {
    const size_t power = *unit / 4;
    const double bytes = number * std::pow(*unit % 4 < 2 ? 1000 : 1024, power);
    if (bytes >= 0 && bytes < 0x1p63) return static_cast<std::uint64_t>(bytes);
  }
  throw InputError(fmt::format("{} is \"{}\": expected a size such as 500MB or 4GiB", what, text));
}

Options Options::from_environment() {
  Options options{.cache_dir = setting("KERNJIT_CACHE_DIR"),
                  .cache_remote = setting("KERNJIT_CACHE_REMOTE"),
                  .tuning = setting("KERNJIT_TUNING"),
                  .no_compile = switched_on("KERNJIT_NO_COMPILE"),
                  .log = switched_on("KERNJIT_LOG"),
                  .record = setting("KERNJIT_RECORD"),
                  .cache_max_bytes = size_cap("KERNJIT_CACHE_MAX_SIZE")};
  if (options.cache_dir.empty()) options.cache_dir = default_cache_dir();
  std::istringstream layers(setting("KERNJIT_CACHE_LAYERS"));
  for (std::string layer; std::getline(layers, layer, ':');) {
    if (!layer.empty()) options.cache_layers.emplace_back(layer);
  }
  return options;
}

}  // namespace jit
