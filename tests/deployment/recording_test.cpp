#include <set>
#include <utility>

#include "compiler/spec/document.hpp"
#include "compiler/spec/node.hpp"
#include "runtime/loading/record.hpp"
#include "tests/deployment/fixture.hpp"

namespace jit::test::deployment {
namespace {

class Recordings : public testing::Test {
 protected:
  static Spec spec(int length) {
    return Spec::parse(R"({"op": "amax", "x": {"dtype": "f32", "shape": [)" + std::to_string(length) + "]}}");
  }

  std::multiset<std::string> recorded() const {
    const Manifest manifest = Manifest::read(file);
    EXPECT_EQ(manifest.errors, std::vector<std::string>());
    std::multiset<std::string> specs;
    for (const Manifest::Item& item : manifest.items) specs.insert(item.spec.canonical());
    return specs;
  }

  const Scratch scratch;
  const fs::path file = scratch / "record.json";
};

TEST_F(Recordings, C17_TwoRanksWorkLinearlyAndPassTheManifestsLimit) {
  constexpr int kSpecs = 10'500;
  Recorder ranks[] = {Recorder(file), Recorder(file)};
  std::multiset<std::string> wanted;
  std::uintmax_t size = 0;
  std::uintmax_t rewritten = 0;
  for (int length = 1; length <= kSpecs; ++length) {
    const Spec next = spec(length);
    wanted.insert(next.canonical());
    ranks[length / 100 % 2].add(next);
    if (length % 50 == 0) ranks[1 - length / 100 % 2].add(next);
    // Only a rewrite changes the size, and only after one does the other rank read all of it.
    const std::uintmax_t before = std::exchange(size, fs::file_size(file));
    if (size != before && length > 300) rewritten += size;
  }
  EXPECT_LT(rewritten, 4 * size);
  EXPECT_TRUE(recorded() == wanted);
  EXPECT_EQ(Node::read(file)["kernels"].items(0, kSpecs).size(), kSpecs);  // It is plain JSON too.

  Recorder later(file);
  for (const int length : {7, kSpecs + 1}) later.add(spec(length));
  EXPECT_EQ(recorded().size(), kSpecs + 1);
}

TEST_F(Recordings, C17_AShortOneIsSortedWhateverTheOrder) {
  Recorder recorder(file);
  for (const int length : {3, 1, 2}) recorder.add(spec(length));
  EXPECT_EQ(read_file(file), manifest_text({spec(1).canonical(), spec(2).canonical(), spec(3).canonical()}));
}

TEST_F(Recordings, C17_AFileOverTheSizeLimitIsReadAndABadLineIsNamed) {
  std::string text = manifest_text({spec(1).canonical(), R"({"op": "amx"})", spec(2).canonical()});
  write_file(file, text.insert(text.rfind("\n]"), kMaxJsonBytes + (1 << 20), ' '));
  const Manifest manifest = Manifest::read(file);
  EXPECT_EQ(manifest.items.size(), 2U);
  ASSERT_EQ(manifest.errors.size(), 1U);
  EXPECT_TRUE(has(manifest.errors[0], R"(record.json: $.kernels[1]: $.op is "amx")"));
}

}  // namespace
}  // namespace jit::test::deployment
