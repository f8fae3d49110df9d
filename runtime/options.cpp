#include <cstdlib>
#include <sstream>

#include <fmt/format.h>
#include <jit/runtime.hpp>

#include "compiler/words.hpp"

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

std::filesystem::path default_cache_dir() {
  if (const std::filesystem::path xdg = setting("XDG_CACHE_HOME"); xdg.is_absolute()) return xdg / "kernjit";
  const std::filesystem::path home = setting("HOME");
  return home.empty() ? home : home / ".cache" / "kernjit";
}

}  // namespace

Options Options::from_environment() {
  Options options{.cache_dir = setting("KERNJIT_CACHE_DIR"),
                  .cache_remote = setting("KERNJIT_CACHE_REMOTE"),
                  .tuning = setting("KERNJIT_TUNING"),
                  .no_compile = switched_on("KERNJIT_NO_COMPILE"),
                  .log = switched_on("KERNJIT_LOG")};
  if (options.cache_dir.empty()) options.cache_dir = default_cache_dir();
  std::istringstream layers(setting("KERNJIT_CACHE_LAYERS"));
  for (std::string layer; std::getline(layers, layer, ':');) {
    if (!layer.empty()) options.cache_layers.emplace_back(layer);
  }
  return options;
}

}  // namespace jit
