#include "tools/kernjit/io/safetensors.hpp"

#include <gmock/gmock.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <fstream>
#include <iterator>

#include <jit/error.hpp>

#include "tests/support/scratch.hpp"

namespace jit::tools {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;
using testing::ThrowsMessage;

const HostTensor kPair = {.dtype = DType::f16, .shape = {2}, .bytes = "abcd"};

std::string encode(const std::string& header, const std::string& data = "") {
  const std::uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data;
}

// A file with one tensor, x, and four bytes of data.
std::string encode_x(const std::string& shape, const std::string& offsets) {
  return encode(R"({"x":{"dtype":"F16","shape":)" + shape + R"(,"data_offsets":)" + offsets + "}}", "abcd");
}

class Safetensors : public testing::Test {
 protected:
  void put(const std::string& bytes) const { std::ofstream(path_, std::ios::binary) << bytes; }
  HostTensor read_x() const { return SafetensorsFile(path_).read("x"); }

  template <typename Exception = InputError>
  auto fails_with(const std::string& cause) const {
    return ThrowsMessage<Exception>(AllOf(StartsWith(path_.string() + ": "), HasSubstr(cause)));
  }

  test::Scratch scratch_;
  fs::path path_ = scratch_ / "t.safetensors";
};

TEST_F(Safetensors, RoundTripsEveryDTypeAndRank) {
  const std::map<std::string, HostTensor> tensors = {{"a", {DType::e4m3, {3}, "abc"}},
                                                     {"b", {DType::e5m2, {1, 1, 1}, std::string(1, '\0')}},
                                                     {"c", {DType::bf16, {2, 1}, "defg"}},
                                                     {"empty", {DType::f32, {0, 5}, ""}},
                                                     {"quoted \"é\"", {DType::i64, {1}, "hijklmno"}},
                                                     {"scalar", {DType::i32, {}, "pqrs"}},
                                                     {"x", kPair}};
  write_safetensors(path_, tensors);

  const SafetensorsFile file(path_);
  EXPECT_EQ(file.names().size(), tensors.size());
  for (const auto& [name, tensor] : tensors) EXPECT_EQ(file.read(name), tensor) << name;

  write_safetensors(path_, {});
  EXPECT_THAT(SafetensorsFile(path_).names(), ElementsAre());
}

TEST_F(Safetensors, WritesEachTensorAligned) {
  write_safetensors(path_, {{"a", {DType::e4m3, {1}, "z"}}, {"x", kPair}});
  std::ifstream file(path_, std::ios::binary);
  EXPECT_EQ(std::string(std::istreambuf_iterator<char>(file), {}),
            encode(R"({"a":{"data_offsets":[4,5],"dtype":"F8_E4M3","shape":[1]},)"
                   R"("x":{"data_offsets":[0,4],"dtype":"F16","shape":[2]}} )",
                   "abcdz"));
}

TEST_F(Safetensors, ReadsOneTensorOfAHugeFileWithOtherDTypes) {
  put(encode(R"({"__metadata__": {"format": "pt"},
                 "x": {"dtype": "F16", "shape": [2], "data_offsets": [0, 4]},
                 "mask": {"dtype": "BOOL", "shape": [1099511627776], "data_offsets": [4, 1099511627780]}})",
             "abcd"));
  fs::resize_file(path_, fs::file_size(path_) + (1ULL << 40));  // Sparse.

  const SafetensorsFile file(path_);
  EXPECT_THAT(file.names(), ElementsAre("mask", "x"));
  EXPECT_EQ(file.read("x"), kPair);
  EXPECT_THAT([&] { file.read("mask"); }, fails_with("'mask' has dtype BOOL; allowed: F32, F16"));
}

TEST_F(Safetensors, NamesWhatIsMalformed) {
  const std::pair<std::string, std::string> cases[] = {
      {"", "truncated"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"},
      {"PK\3\4 is how a PyTorch pickle starts", "the limit is 16 MiB"},
      {encode("{}").substr(0, 9), "truncated"},
      {encode("{"), "its header: not valid JSON"},
      {encode("[]"), "expected an object"},
      {encode(std::string(100'000, '[') + std::string(100'000, ']')), "nested deeper than 32"},
      {encode("{}"), "has no tensor 'x'"},
      {encode(R"({"x":{},"x":{}})"), "$.x: this key is given twice"},
      {encode(R"({"x":1})"), "$.x is 1: expected an object"},
      {encode(R"({"x":{"dtype":"F16"}})"), "$.x.shape is missing"},
      {encode_x("[-2]", "[0,4]"), "$.x.shape[0] is -2"},
      {encode_x("[2.5]", "[0,4]"), "$.x.shape[0] is 2.5"},
      {encode_x("[9223372036854775808]", "[0,4]"), "$.x.shape[0] is 9223372036854775808"},
      {encode_x("[4294967296,4294967296,2]", "[0,4]"), "overflows"},
      {encode_x("[3]", "[0,4]"), "has 4 bytes, but F16 [3] takes 6"},
      {encode_x("[2]", "[4]"), "$.x.data_offsets is [4]"},
      {encode_x("[2]", "[4,0]"), "$.x.data_offsets[1] is 0"},
      {encode_x("[1]", "[2,4]"), "begins at offset 2, not at 0"},
      {encode_x("[1]", "[0,2]"), "2 bytes after its last tensor"},
      {encode_x("[4]", "[0,8]"), "truncated: it holds 4 of 8 bytes"},
      {encode(R"({"x":{"dtype":"F16","shape":[2],"data_offsets":[0,4]},
                  "y":{"dtype":"F16","shape":[1],"data_offsets":[2,4]}})",
              "abcd"),
       "'y' begins at offset 2, not at 4"}};
  for (const auto& [bytes, cause] : cases) {
    put(bytes);
    EXPECT_THAT([&] { read_x(); }, fails_with(cause));
  }
}

TEST_F(Safetensors, NoticesAFileCutShortAfterOpening) {
  write_safetensors(path_, {{"x", kPair}});
  const SafetensorsFile file(path_);
  fs::resize_file(path_, fs::file_size(path_) - 1);
  EXPECT_THAT([&] { file.read("x"); }, fails_with("truncated"));
}

TEST_F(Safetensors, RejectsWhatIsNoFile) {
  const auto expect_rejected = [&](const std::string& cause) {
    EXPECT_THAT([&] { read_x(); }, fails_with(cause));
    EXPECT_THAT([&] { write_safetensors(path_, {}); }, fails_with(cause));
  };
  path_ = scratch_.path();
  expect_rejected("is a folder");
  path_ = scratch_ / "absent/t.safetensors";
  expect_rejected("No such file or directory");
  path_ = scratch_ / "pipe";
  ASSERT_EQ(mkfifo(path_.c_str(), 0600), 0);
  expect_rejected("not a regular file");
}

TEST_F(Safetensors, WritesThroughALink) {
  put("old");
  fs::create_symlink(path_, scratch_ / "link");
  write_safetensors(scratch_ / "link", {{"x", kPair}});
  EXPECT_EQ(read_x(), kPair);
}

TEST_F(Safetensors, AFailedWriteLosesNothing) {
  write_safetensors(path_, {{"x", kPair}});
  const auto write_x = [&](std::int64_t extent) {
    write_safetensors(path_, {{"x", {DType::e4m3, {extent}, std::string(1 << 20, 'z')}}});
  };
  EXPECT_THAT([&] { write_x(3); }, fails_with<Error>("which is not e4m3 [3]"));

  // A limit on file size stands in for a full disk.
  rlimit usual{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &usual), 0);
  const rlimit tight = {.rlim_cur = 1 << 19, .rlim_max = usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &tight), 0);
  EXPECT_THAT([&] { write_x(1 << 20); }, fails_with<Error>("File too large"));
  setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);

  EXPECT_EQ(read_x(), kPair);
  EXPECT_EQ(std::distance(fs::directory_iterator(scratch_.path()), {}), 1);
}

}  // namespace
}  // namespace jit::tools
