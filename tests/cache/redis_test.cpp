#include <arpa/inet.h>
#include <sys/socket.h>

#include <thread>

#include "cache/redis_url.hpp"
#include "tests/cache/fixture.hpp"

namespace jit::cache::test {
namespace {

using ::testing::AllOf;
using ::testing::Not;

TEST(CacheRedisUrl, ReadsEveryPart) {
  const auto parts = [](const char* text) {
    const RedisUrl url = parse_redis_url(text);
    return fmt::format("{}|{}|{}|{}|{}", url.user, url.password, url.host, url.port, url.database);
  };
  EXPECT_EQ(parts("redis://host"), "||host|6379|0");
  EXPECT_EQ(parts("redis://:p@s/s:@host:1/"), "|p@s/s:|host|1|0");
  EXPECT_EQ(parts("redis://me:a%25%40@[::1]:7000/3"), "me|a%@|::1|7000|3");
  EXPECT_EQ(parts("redis://[::1]"), "||::1|6379|0");
}

TEST(CacheRedisUrl, ABadOneIsRefusedWithoutBeingQuoted) {
  for (const char* text : {"rediss://:secret@h", "redis://secret@h", "redis://me:secret", "redis://:secret@",
                           "redis://:secret@h:65536", "redis://:secret@h/x", "redis://:secret%4@h"}) {
    EXPECT_THAT([&] { Store(Options{.remote = text}); },
                ::testing::ThrowsMessage<std::invalid_argument>(Not(HasSubstr("secret"))))
        << text;
  }
}

// Owns a loopback port for the whole test, and refuses connections until something serves it.
class CacheRemote : public CacheTest {
 protected:
  void SetUp() override {
#if !KERNJIT_HAS_REDIS
    GTEST_SKIP() << "built without hiredis";
#endif
    // With SO_REUSEADDR on both, redis-server can listen on the port while this socket keeps it reserved.
    const int on = 1;
    socklen_t size = sizeof address_;
    ASSERT_EQ(::setsockopt(socket_, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on), 0);
    ASSERT_EQ(::bind(socket_, address(), size), 0);
    ASSERT_EQ(::getsockname(socket_, address(), &size), 0);
    options.remote = url();
    options.remote_wait = 30s;
  }
  ~CacheRemote() override { ::close(socket_); }

  int port() const { return ntohs(address_.sin_port); }
  std::string url(const std::string& login = "") const {
    return fmt::format("redis://{}127.0.0.1:{}", login, port());
  }

  // A store on another host: the same remote, and an empty disk.
  Store elsewhere() {
    Options changed = options;
    changed.directory = scratch / std::to_string(++hosts_);
    return open(changed);
  }

  // A stand-in that logs each connection and passes it to `answer`.
  void serve(const std::function<void(int)>& answer) {
    ASSERT_EQ(::listen(socket_, 16), 0);
    server.emplace([&] {
      for (;;) {
        const int client = ::accept(socket_, nullptr, nullptr);
        std::ofstream(scratch / "connections", std::ios::app) << 'x';
        char request[256];
        if (::recv(client, request, sizeof request, 0) > 0) answer(client);
        ::close(client);
      }
    });
  }
  std::size_t connections() const { return slurp(scratch / "connections").size(); }
  static void say(int client, std::string_view text) {
    ::send(client, text.data(), text.size(), MSG_NOSIGNAL);
  }

  void expect_one_warning(const ::testing::Matcher<std::string>& matcher) {
    const Store store = elsewhere();
    for (int n = 1; n <= 3; ++n) EXPECT_TRUE(fill(store, n, Reach::fleet));
    EXPECT_THAT(std::exchange(warnings, {}), ElementsAre(matcher));
  }

  std::optional<Child> server;

 private:
  sockaddr* address() { return reinterpret_cast<sockaddr*>(&address_); }

  const int socket_ = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  sockaddr_in address_{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  int hosts_ = 0;
};

TEST_F(CacheRemote, ConstructionAndHostEntriesNeverConnect) {
  serve([](int) {});
  EXPECT_TRUE(fill(open(), 1, Reach::host));
  EXPECT_FALSE(hits(open(), 2, Reach::host));
  EXPECT_FALSE(fill(open(), 1, Reach::fleet));
  EXPECT_EQ(connections(), 0u);
}

TEST_F(CacheRemote, ADeadServerCostsOneWarning) { expect_one_warning(HasSubstr("refused")); }

TEST_F(CacheRemote, AServerThatHangsUpIsTriedOnce) {
  serve([](int) {});
  expect_one_warning(HasSubstr("closed"));
  EXPECT_EQ(connections(), 1u);
}

TEST_F(CacheRemote, AServerThatTricklesIsGivenUp) {
  options.remote_wait = 20ms;
  serve([](int client) {
    for (say(client, "$1000000\r\n");; std::this_thread::sleep_for(5ms)) say(client, "x");
  });
  expect_one_warning(HasSubstr("too slow"));
}

TEST_F(CacheRemote, AServerThatIsAlwaysJustInTimeIsGivenUp) {
  options.remote_wait = 100ms;
  serve([](int client) { std::this_thread::sleep_for(160ms), say(client, "$-1\r\n"); });
  expect_one_warning(HasSubstr("too slow"));
}

TEST_F(CacheRemote, AReplyOfTheWrongKindIsRefused) {
  serve([](int client) { say(client, "*2000000000\r\n"); });
  expect_one_warning(HasSubstr("malformed"));
}

TEST_F(CacheRemote, AHangUpDuringAWriteRaisesNoSignal) {
  serve([](int client) { say(client, "$-1\r\n"), ::shutdown(client, SHUT_RDWR); });
  Entry big{{}, std::string(16 << 20, 'x')};  // More than the socket's buffers take.
  EXPECT_TRUE(open().find_or_make(key(1), Reach::fleet, [&] { return big; }) == big);
  EXPECT_EQ(connections(), 2u);
}

TEST_F(CacheRemote, APasswordThatTheServerQuotesIsNotPrinted) {
  serve(
      [](int client) { say(client, "-ERR unknown command 'AUTH', with args beginning with: 'secret'\r\n"); });
  options.remote = url(":secret@");
  expect_one_warning(AllOf(HasSubstr("login refused"), Not(HasSubstr("secret"))));
}

class CacheRedis : public CacheRemote {
 protected:
  void SetUp() override {
    CacheRemote::SetUp();
    if (IsSkipped() || HasFailure()) return;
    if (std::system("command -v redis-server >/dev/null") != 0) GTEST_SKIP() << "no redis-server";
    spill(scratch / "redis.conf", fmt::format("bind 127.0.0.1\nport {}\nsave \"\"\ndir {}\nlogfile log\n",
                                              port(), scratch.path().string()));
    server.emplace(
        [&] { ::execlp("redis-server", "redis-server", (scratch / "redis.conf").c_str(), nullptr); });
    for (int i = 0; i < 3000 && cli("ping") != "PONG\n"; ++i) std::this_thread::sleep_for(5ms);
    ASSERT_EQ(cli("ping"), "PONG\n") << slurp(scratch / "log");
  }

  std::string cli(const std::string& arguments) {
    const fs::path output = scratch / "output";
    const std::string command =
        fmt::format("redis-cli -h 127.0.0.1 -p {} {} >'{}' 2>&1", port(), arguments, output.string());
    return std::system(command.c_str()) == 0 ? slurp(output) : "";
  }
};

TEST_F(CacheRedis, WritesBackAndReadsThroughToDisk) {
  EXPECT_TRUE(fill(elsewhere(), 1, Reach::fleet));
  EXPECT_FALSE(fill(elsewhere(), 1, Reach::fleet));
  EXPECT_FALSE(hits(open(), 1, Reach::host));
  EXPECT_TRUE(hits(open(), 1, Reach::fleet));
  server->kill();
  EXPECT_TRUE(hits(open(), 1, Reach::fleet));
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_F(CacheRedis, C3_ADamagedOrMisplacedEntryIsAMissAndIsReplaced) {
  for (const int n : {1, 2}) fill(elsewhere(), n, Reach::fleet);
  ASSERT_EQ(cli(fmt::format("rename kernjit:{} kernjit:{}", key(2), key(3))), "OK\n");
  ASSERT_NE(cli(fmt::format("setrange kernjit:{} 1000 damage", key(1))), "");
  for (const int n : {1, 3}) {
    EXPECT_TRUE(fill(elsewhere(), n, Reach::fleet));
    EXPECT_TRUE(hits(elsewhere(), n, Reach::fleet));
  }
}

TEST_F(CacheRedis, LogsInAndSelectsTheDatabase) {
  ASSERT_EQ(cli("acl setuser me on '>p@ss' '~kernjit:*' +@all"), "OK\n");
  ASSERT_EQ(cli("config set requirepass secret"), "OK\n");
  expect_one_warning(HasSubstr("NOAUTH"));
  options.remote = url("me:secret@");
  expect_one_warning(AllOf(HasSubstr("login refused"), Not(HasSubstr("secret"))));

  options.remote = url("me:p%40ss@") + "/3";
  fill(elsewhere(), 1, Reach::fleet);
  options.remote = url(":secret@") + "/3";
  EXPECT_TRUE(hits(elsewhere(), 1, Reach::fleet));
  options.remote = url(":secret@");
  EXPECT_FALSE(hits(elsewhere(), 1, Reach::fleet));
  EXPECT_THAT(warnings, IsEmpty());
}

TEST_F(CacheRedis, AUserWhoMayNotWriteStillReads) {
  fill(elsewhere(), 1, Reach::fleet);
  ASSERT_EQ(cli("acl setuser reader on '>pass' '~kernjit:*' +get"), "OK\n");
  options.remote = url("reader:pass@");
  const Store store = elsewhere();
  EXPECT_TRUE(fill(store, 2, Reach::fleet) && fill(store, 3, Reach::fleet));
  EXPECT_TRUE(hits(store, 1, Reach::fleet));
  EXPECT_THAT(warnings, ElementsAre(HasSubstr("only read")));
}

TEST_F(CacheRedis, AStoppedServerCostsOneWarning) {
  server->signal(SIGSTOP);
  options.remote_wait = 20ms;
  expect_one_warning(HasSubstr("too slow"));
}

TEST_F(CacheRedis, ParentAndForkedChildUseOneStoreTogether) {
  const Store store = open();
  fill(store, 0, Reach::fleet);
  const auto work = [&](int first) {
    for (int n = first; n < first + 20; ++n) fill(store, n, Reach::fleet);
    EXPECT_THAT(warnings, IsEmpty());
  };
  Child child([&] { work(100); });
  work(200);
  EXPECT_TRUE(child.succeeds());
  EXPECT_EQ(cli("dbsize"), "41\n");
}

}  // namespace
}  // namespace jit::cache::test
