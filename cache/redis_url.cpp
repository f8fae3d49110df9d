#include "cache/redis_url.hpp"

#include <charconv>
#include <stdexcept>

namespace jit::cache {
namespace {

[[noreturn]] void refuse(const std::string& part) {
  throw std::invalid_argument("the remote cache's URL has a bad " + part +
                              ": expected redis://[[user]:password@]host[:port][/db]");
}

int number(std::string_view text, int base, int least, int most, const std::string& part) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, base);
  if (error != std::errc() || end != text.data() + text.size() || value < least || value > most) refuse(part);
  return value;
}

std::string unescape(std::string_view text) {
  std::string plain;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '%') {
      plain += text[i];
      continue;
    }
    if (i + 2 >= text.size()) refuse("% escape");
    plain += static_cast<char>(number(text.substr(i + 1, 2), 16, 0, 255, "% escape"));
    i += 2;
  }
  return plain;
}

}  // namespace

RedisUrl parse_redis_url(std::string_view text) {
  constexpr std::string_view kScheme = "redis://";
  if (!text.starts_with(kScheme)) refuse("scheme");
  text.remove_prefix(kScheme.size());

  RedisUrl url;
  if (const std::size_t at = text.rfind('@'); at != text.npos) {
    const std::size_t colon = text.find(':');
    if (colon > at) refuse("password");
    url.user = unescape(text.substr(0, colon));
    url.password = unescape(text.substr(colon + 1, at - colon - 1));
    text.remove_prefix(at + 1);
  }
  if (const std::size_t slash = text.find('/'); slash != text.npos) {
    if (slash + 1 < text.size()) url.database = number(text.substr(slash + 1), 10, 0, 1 << 30, "database");
    text = text.substr(0, slash);
  }
  if (const std::size_t colon = text.rfind(':'); colon != text.npos && !text.ends_with(']')) {
    url.port = number(text.substr(colon + 1), 10, 1, 65535, "port");
    text = text.substr(0, colon);
  }
  const bool ipv6 = text.starts_with('[') && text.ends_with(']');
  url.host = ipv6 ? text.substr(1, text.size() - 2) : text;
  if (url.host.empty() || url.host.find_first_of(ipv6 ? "[]?# " : ":[]?# ") != text.npos) refuse("host");
  return url;
}

}  // namespace jit::cache
