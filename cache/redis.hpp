#pragma once

#include <atomic>
#include <chrono>
#include <optional>
#include <stdexcept>
#include <vector>

#include "cache/redis_url.hpp"

namespace jit::cache {

// Each request has a connection of its own: requests are rare, and threads and forked children then share
// nothing. A failure throws std::runtime_error and turns later requests into no-ops.
class Redis {
 public:
  Redis(std::string_view url, std::chrono::milliseconds wait) : url_(parse_redis_url(url)), patience_(wait) {}

  std::string get(const std::string& key);  // Empty for a miss.

  // A server that refuses this (a replica, a read-only user, no memory left) is still read.
  void set(const std::string& key, std::string_view bytes);

 private:
  struct Reply {
    bool refused;
    std::string text;
  };
  class Connection;

  Reply request(const std::vector<std::string_view>& command);

  const RedisUrl url_;
  std::atomic<std::chrono::milliseconds> patience_;
  std::atomic<bool> reading_ = true;
  std::atomic<bool> writing_ = true;
};

}  // namespace jit::cache
