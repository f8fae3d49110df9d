// Holds README.md and docs/ to the product: their snippets, commands, paths and links.

#include <regex>
#include <sstream>

#include "compiler/plan/tuning.hpp"
#include "runtime/loading/loader.hpp"
#include "tests/support/errors.hpp"
#include "tests/support/program.hpp"

namespace jit::test {
namespace {

namespace fs = std::filesystem;
using Texts = std::vector<std::string>;

fs::path root() { return KERNJIT_SOURCE_FOLDER; }

std::map<fs::path, std::string> pages() {
  std::map<fs::path, std::string> result;
  for (const fs::path& folder : {root(), root() / "docs"}) {
    for (const auto& file : fs::directory_iterator(folder)) {
      if (file.path().extension() == ".md") result[file] = read_file(file);
    }
  }
  return result;
}

// The first group of each match, line by line.
Texts matches(const std::string& text, const char* pattern) {
  const std::regex expression(pattern);
  Texts found;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    found.insert(found.end(), std::sregex_token_iterator(line.begin(), line.end(), expression, 1), {});
  }
  return found;
}

Texts blocks(const std::string& language) {
  const std::string fence = "```" + language + '\n';
  Texts found;
  for (const auto& [file, text] : pages()) {
    for (size_t at = 0; (at = text.find(fence, at)) != text.npos;) {
      at += fence.size();
      found.push_back(text.substr(at, text.find("```", at) - at));
    }
  }
  EXPECT_FALSE(found.empty()) << language;
  return found;
}

std::string without_spaces(std::string text) {
  std::erase_if(text, [](char c) { return c == ' ' || c == '\n'; });
  return text;
}

TEST(Manual, JsonBlocksAreSpecsManifestsOrTunings) {
  for (const std::string& block : blocks("json")) {
    if (holds(block, R"("choices")")) {
      EXPECT_GT(Tuning::parse(block, "").size(), 0U);
    } else {
      EXPECT_EQ(Manifest::parse(block).errors, Texts()) << block;
    }
  }
}

TEST(Manual, CppAndCmakeBlocksComeFromTheExamples) {
  std::string examples;
  for (const auto& file : fs::directory_iterator(root() / "examples")) {
    if (file.is_regular_file()) examples += without_spaces(read_file(file));
  }
  for (const char* language : {"cpp", "c", "cmake"}) {
    for (const std::string& block : blocks(language)) {
      for (const std::string& line : matches(block, "(.+)")) {
        EXPECT_NE(examples.find(without_spaces(line)), examples.npos) << line;
      }
    }
  }
}

TEST(Manual, CommandsAndTheirFlagsExist) {
  const Program kernjit;
  std::map<std::string, Outcome> helps;
  for (const auto& [file, text] : pages()) {
    for (const std::string& call :
         matches(text, R"((?:^    |`|'|=\w+ |&& |RUN |bin/)kernjit ([a-z][^`'&#>]*))")) {
      Texts words = matches(call, "(\\S+)");
      words.resize(words[0] == "cache" && words.size() > 1 ? 2 : 1);
      const auto [help, is_new] = helps.try_emplace(words.back());
      words.emplace_back("--help");
      if (is_new) help->second = kernjit(words);
      EXPECT_TRUE(holds(help->second.out, help->first + " [OPTIONS]")) << file << ": " << call;
      for (const std::string& flag : matches(call, R"([ \[](--?[a-zA-Z][a-z-]*))")) {
        EXPECT_TRUE(holds(help->second.out, flag)) << file << ": " << call;
      }
    }
  }
  EXPECT_GE(helps.size(), 10U);
}

TEST(Manual, LinksLeadToFilesAndHeadings) {
  const auto anchors = [](const fs::path& file) {
    Texts headings = matches(read_file(file), "^#+ (.*)");
    for (std::string& heading : headings) {
      std::erase_if(heading, [](unsigned char c) { return std::ispunct(c) != 0 && c != '-' && c != '_'; });
      for (char& c : heading) c = c == ' ' ? '-' : static_cast<char>(std::tolower(c));
    }
    return headings;
  };
  for (const auto& [file, text] : pages()) {
    for (const std::string& link : matches(text, R"(\]\(([^): ]+)\))")) {
      const size_t hash = link.find('#');
      const fs::path target = hash == 0 ? file : file.parent_path() / link.substr(0, hash);
      EXPECT_TRUE(fs::exists(target)) << file << ": " << link;
      if (hash == link.npos) continue;
      EXPECT_EQ(std::ranges::count(anchors(target), link.substr(hash + 1)), 1) << file << ": " << link;
    }
  }
}

TEST(Manual, PathsInTheRepositoryExist) {
  for (const auto& [file, text] : pages()) {
    for (const std::string& path :
         matches(text,
                 "[` ]((?:cache|cmake|compiler|docs|examples|runtime|templates|tests|tools)/[a-z0-9_./-]*)[` "
                 "]")) {
      EXPECT_TRUE(fs::exists(root() / path)) << file << ": " << path;
    }
  }
}

class ServeExample : public testing::Test {
 protected:
  void SetUp() override {
    serve.executable.replace_filename("example_serve");
    write_file(serve / "model.json", R"({"op": "amax", "x": {"dtype": "f32", "shape": [8]}})");
  }
  Program serve;
};

TEST_F(ServeExample, BuildsWithNoGpu) {
  EXPECT_TRUE(holds(serve({"build"}).out, " 0 cached"));
  EXPECT_TRUE(serve({"build"}).out.starts_with("0 compiled"));
}

TEST_F(ServeExample, ServesOnAGpu) {
  try {
    resolve_target("cuda");
  } catch (const Error& error) {
    GTEST_SKIP() << error.what();
  }
  const Outcome outcome = serve({});
  EXPECT_TRUE(holds(outcome.out, "scale 2\n")) << outcome.err;
}

}  // namespace
}  // namespace jit::test
