#pragma once

#include <string>
#include <string_view>

namespace jit::cache {

struct RedisUrl {
  std::string user;
  std::string password;
  std::string host;
  int port = 6379;
  int database = 0;
};

// Throws std::invalid_argument, which quotes no part of the text: any part may be a misplaced password.
RedisUrl parse_redis_url(std::string_view text);

}  // namespace jit::cache
