#include <dlfcn.h>
#include <fmt/format.h>
#include <gmock/gmock.h>

#include <future>
#include <stdexcept>

#include "compiler/backend/llvm/backend.hpp"

namespace jit {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;
using testing::ThrowsMessage;

auto fails_with(const std::string& text) { return ThrowsMessage<std::runtime_error>(HasSubstr(text)); }

class LlvmBackendTest : public testing::Test {
 protected:
  void SetUp() override {
    void* module = dlopen("libkernjit_llvm.so", RTLD_NOW);
    if (module == nullptr) GTEST_SKIP() << dlerror();
    backend_ = reinterpret_cast<decltype(&kernjit_llvm_backend)>(dlsym(module, "kernjit_llvm_backend"))();
  }

  // The function `f` of the source.
  template <typename Signature>
  Signature* build(const std::string& source, const std::vector<SourceFile>& headers = {},
                   const std::vector<std::string>& flags = {}) {
    return reinterpret_cast<Signature*>(
        backend_->load(backend_->compile(source, headers, flags), {"f"}).at(0));
  }

  const LlvmBackend* backend_ = nullptr;
};

TEST_F(LlvmBackendTest, DescribesItself) {
  EXPECT_THAT(backend_->version(), StartsWith("LLVM 19."));
  EXPECT_THAT(backend_->host(), AllOf(HasSubstr("-linux-"), HasSubstr(",+")));
}

TEST_F(LlvmBackendTest, IncludesHeadersByTheirPaths) {
  const std::vector<SourceFile> headers = {
      {"common/twice.hpp", "#pragma once\nconstexpr auto twice(auto x) { return 2 * x; }"},
      {"cpu/op.hpp", "#include \"common/twice.hpp\"\ninline int op(int x) { return twice(x) + 1; }"}};
  const auto f = build<int(int)>(R"(
    #include "common/twice.hpp"
    #include "cpu/op.hpp"
    extern "C" int f(int x) { return op(x); })",
                                 headers);
  EXPECT_EQ(f(20), 41);
}

TEST_F(LlvmBackendTest, ReadsNothingFromDisk) {
  EXPECT_THAT([&] { backend_->compile("#include <stddef.h>", {}, {}); }, fails_with("file not found"));
  EXPECT_THAT([&] { backend_->compile("#include \"/dev/null\"", {}, {}); }, fails_with("file not found"));
}

TEST_F(LlvmBackendTest, ReturnsAddressesInTheOrderAsked) {
  const std::string object = backend_->compile("int a = 1, b = 2;", {}, {});
  const std::vector<void*> addresses = backend_->load(object, {"b", "a"});
  ASSERT_EQ(addresses.size(), 2);
  EXPECT_EQ(*static_cast<int*>(addresses[0]), 2);
  EXPECT_EQ(*static_cast<int*>(addresses[1]), 1);
}

TEST_F(LlvmBackendTest, KeepsEqualNamesApartAcrossThreads) {
  // `value` is a weak symbol, which a linker would merge.
  constexpr std::string_view kSource = R"(
    inline volatile int value = {};
    extern "C" int f() {{ return value; }})";
  std::vector<std::future<int (*)()>> functions(16);
  for (int i = 0; i < 16; ++i) {
    functions[i] = std::async(std::launch::async, [&, i] { return build<int()>(fmt::format(kSource, i)); });
  }
  for (int i = 0; i < 16; ++i) EXPECT_EQ(functions[i].get()(), i);
}

TEST_F(LlvmBackendTest, CallsTheCLibrary) {
  const auto f = build<void(float*, const float*, std::size_t)>(R"(
    extern "C" void f(float* y, const float* x, unsigned long n) {
      __builtin_memset(y, 0, 8 * n);
      __builtin_memcpy(y, x, 4 * n);
      y[0] = __builtin_fmaf(__builtin_expf(y[0]), 2, __builtin_sqrtf(y[1]));
    })");
  const float x[] = {0, 9};
  float y[] = {-1, -1, -1, -1};
  f(y, x, 2);
  EXPECT_THAT(y, ElementsAre(5, 9, 0, 0));
}

TEST_F(LlvmBackendTest, RoundsTwiceWithoutContraction) {
  const auto f = build<float(float, float)>(R"(extern "C" float f(float a, float c) { return a * a + c; })",
                                            {}, {"-ffp-contract=off"});
  EXPECT_EQ(f(1 + 0x1p-12F, -1 - 0x1p-11F), 0);  // Fused, it would be 2^-24.
}

TEST_F(LlvmBackendTest, VectorizesLoops) {
  // A remark cannot be made an error, but it shows in the log of a compilation that fails later on.
  const std::string source = R"(
    extern "C" [[gnu::error("show the log")]] void fail();
    void f(float* y, int n) {
      for (int i = 0; i < n; ++i) y[i] = __builtin_sqrtf(y[i]);
      fail();
    })";
  EXPECT_THAT([&] { backend_->compile(source, {}, {"-Rpass=loop-vectorize"}); },
              fails_with("vectorized loop"));
}

TEST_F(LlvmBackendTest, ReportsDiagnosticsAndPrintsNothing) {
  testing::internal::CaptureStderr();
  EXPECT_THAT([&] { backend_->compile("#include \"a/b.hpp\"", {{"a/b.hpp", "\nint x = y;"}}, {}); },
              fails_with("a/b.hpp:2:9: error: use of undeclared identifier 'y'"));
  EXPECT_THAT([&] { backend_->compile("", {}, {"-fnonsense"}); }, fails_with("-fnonsense"));
  EXPECT_THAT([&] { backend_->compile("void f() { int x; }", {}, {"-Wall", "-Werror"}); },
              fails_with("unused variable"));
  EXPECT_THAT([&] { build<void()>(R"(extern "C" { void absent(); void f() { absent(); } })"); },
              fails_with("absent"));
  EXPECT_THAT([&] { build<void()>("int g;"); }, fails_with("Symbols not found: [ f ]"));
  EXPECT_THAT([&] { backend_->load("no object", {"f"}); }, fails_with("not recognized as a valid object"));
  EXPECT_EQ(testing::internal::GetCapturedStderr(), "");

  EXPECT_EQ(build<int()>(R"(extern "C" int f() { return 7; })")(), 7);
}

}  // namespace
}  // namespace jit
