#include "cache/redis.hpp"

#include <fmt/format.h>
#include <poll.h>
#include <sys/socket.h>

#include <memory>
#include <system_error>

#include "cache/entry.hpp"

#if KERNJIT_HAS_REDIS
#include <hiredis/hiredis.h>
#endif

namespace jit::cache {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

// What a request takes beyond this comes out of the patience, so a server that always answers just in time
// also costs one bounded wait.
constexpr milliseconds kPrompt{100};

std::string remote_key(const std::string& key) { return "kernjit:" + key; }

}  // namespace

#if KERNJIT_HAS_REDIS

// hiredis connects, formats and parses, but the bytes are moved here: its writes can raise SIGPIPE, and its
// timeout starts again with every byte that arrives.
class Redis::Connection {
 public:
  Connection(const RedisUrl& url, Clock::time_point deadline)
      : context_(redisConnectNonBlock(url.host.c_str(), url.port), redisFree), deadline_(deadline) {
    if (!context_) throw std::bad_alloc();
    if (context_->err) throw std::runtime_error(context_->errstr);
  }

  Reply call(const std::vector<std::string_view>& command) {
    send(command);
    return receive();
  }

 private:
  void send(const std::vector<std::string_view>& command) {
    std::vector<const char*> words;
    std::vector<std::size_t> sizes;
    for (const std::string_view word : command) {
      words.push_back(word.data());
      sizes.push_back(word.size());
    }
    char* text = nullptr;
    const auto size =
        redisFormatCommandArgv(&text, static_cast<int>(words.size()), words.data(), sizes.data());
    if (size < 0) throw std::bad_alloc();
    const std::unique_ptr<char, void (*)(char*)> owner(text, redisFreeCommand);
    for (std::string_view rest(text, static_cast<std::size_t>(size)); !rest.empty();) {
      await(POLLOUT);
      rest.remove_prefix(moved(::send(context_->fd, rest.data(), rest.size(), MSG_NOSIGNAL)));
    }
  }

  Reply receive() {
    void* parsed = nullptr;
    for (std::size_t total = 0; !parsed;) {
      char buffer[16384];
      await(POLLIN);
      const std::size_t size = moved(::recv(context_->fd, buffer, sizeof buffer, 0));
      // Only a status, an error or a string is due. hiredis would allocate whatever an array claims.
      const bool expected =
          total > 0 || size == 0 || std::string_view("+-$").find(buffer[0]) != std::string_view::npos;
      total += size;
      if (!expected || total > kMaxEntryBytes + sizeof buffer ||
          redisReaderFeed(context_->reader, buffer, size) != REDIS_OK ||
          redisReaderGetReply(context_->reader, &parsed) != REDIS_OK) {
        throw std::runtime_error("malformed reply");
      }
    }
    const std::unique_ptr<redisReply, void (*)(void*)> reply(static_cast<redisReply*>(parsed),
                                                             freeReplyObject);
    return {reply->type == REDIS_REPLY_ERROR, std::string(reply->str, reply->str + reply->len)};
  }

  void await(short event) const {
    pollfd socket{context_->fd, event, 0};
    for (;;) {
      const milliseconds left = std::chrono::ceil<milliseconds>(deadline_ - Clock::now());
      if (left.count() <= 0) throw std::runtime_error("too slow to answer");
      if (::poll(&socket, 1, static_cast<int>(left.count())) > 0) return;
    }
  }

  static std::size_t moved(ssize_t count) {
    if (count == 0) throw std::runtime_error("connection closed");
    if (count < 0 && errno != EINTR && errno != EAGAIN)
      throw std::system_error(errno, std::generic_category());
    return count < 0 ? 0 : static_cast<std::size_t>(count);
  }

  std::unique_ptr<redisContext, void (*)(redisContext*)> context_;
  Clock::time_point deadline_;
};

#else

class Redis::Connection {
 public:
  Connection(const RedisUrl&, Clock::time_point) {
    throw std::runtime_error("kernjit was built without hiredis");
  }
  Reply call(const std::vector<std::string_view>&) { return {}; }
};

#endif

Redis::Reply Redis::request(const std::vector<std::string_view>& command) try {
  const Clock::time_point due = Clock::now() + kPrompt;
  const milliseconds patience = patience_;
  Connection connection(url_, due + patience);
  if (!url_.user.empty() || !url_.password.empty()) {
    std::vector<std::string_view> login{"AUTH", url_.password};
    if (!url_.user.empty()) login.insert(login.begin() + 1, url_.user);
    // The server's own words are left out, since they can quote the password.
    if (connection.call(login).refused) throw std::runtime_error("login refused");
  }
  if (url_.database != 0) {
    const Reply reply = connection.call({"SELECT", std::to_string(url_.database)});
    if (reply.refused) throw std::runtime_error(reply.text);
  }
  Reply reply = connection.call(command);
  // A plain store: threads that are late together have waited once.
  const auto late = std::chrono::floor<milliseconds>(Clock::now() - due);
  if (late.count() > 0) patience_ = patience - late;
  if (reply.refused && command[0] == "GET") throw std::runtime_error(reply.text);
  return reply;
} catch (const std::runtime_error& error) {
  reading_ = writing_ = false;
  throw std::runtime_error(
      fmt::format("Redis at {}:{} is no longer used: {}", url_.host, url_.port, error.what()));
}

std::string Redis::get(const std::string& key) {
  return reading_ ? request({"GET", remote_key(key)}).text : "";
}

void Redis::set(const std::string& key, std::string_view bytes) {
  if (!writing_) return;
  const Reply reply = request({"SET", remote_key(key), bytes});
  if (!reply.refused) return;
  writing_ = false;
  throw std::runtime_error(
      fmt::format("Redis at {}:{} is only read from now on: {}", url_.host, url_.port, reply.text));
}

}  // namespace jit::cache
