#include "compiler/spec/document.hpp"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>

#include <fmt/format.h>
#include <xxhash.h>
#include <jit/error.hpp>
#include <nlohmann/json.hpp>

namespace jit {
namespace {

using nlohmann::json;

constexpr size_t kMaxDepth = 32;
constexpr size_t kMaxValues = 500'000;
// The library keeps all it has read since the last string or number began, and quotes that in an error at
// up to eight bytes for one.
constexpr size_t kMaxStretch = 2 << 20;
constexpr size_t kLongestShown = 80;
constexpr std::string_view kSpace = " \t\r\n";

bool is_plain(char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; }

}  // namespace

std::string read_json_text(const std::filesystem::path& file) {
  std::ifstream stream(file, std::ios::binary);
  std::string text;
  for (char chunk[1 << 16]; stream && text.size() <= kMaxJsonBytes;) {
    text.append(chunk, stream.read(chunk, sizeof chunk).gcount());
  }
  if (!stream && !stream.eof()) throw InputError(fmt::format("{}: {}", file.string(), std::strerror(errno)));
  return text;
}

std::string shown(const json& value) {
  const std::string text = value.dump(-1, ' ', /*ensure_ascii=*/true);
  return text.size() > kLongestShown ? text.substr(0, kLongestShown) + "..." : text;
}

std::string step_to(std::string_view key) {
  if (key.size() < kLongestShown && std::ranges::all_of(key, is_plain)) return "." + std::string(key);
  return fmt::format("[{}]", shown(key));
}

std::string step_to(size_t index) { return "[" + std::to_string(index) + "]"; }

// A pass ahead of the real parse, which has no limits and would keep the last of two equal keys in silence.
// It is also the parser's input, and so knows how far that has read.
class Document::Checker : public json::json_sax_t, std::streambuf {
 public:
  Checker(Document& document, std::string_view text) : document_(document), text_(text) {
    char* begin = const_cast<char*>(text.data());
    setg(begin, begin, begin);
  }

  void run() {
    std::istream stream(this);
    json::sax_parse(stream, this, json::input_format_t::json, /*strict=*/true, /*ignore_comments=*/true);
  }

  bool null() override { return value(); }
  bool boolean(bool /*unused*/) override { return value(); }
  bool number_integer(number_integer_t /*unused*/) override { return token(); }
  bool number_unsigned(number_unsigned_t /*unused*/) override { return token(); }
  bool number_float(number_float_t /*unused*/, const string_t& /*unused*/) override { return token(); }
  bool string(string_t& /*unused*/) override { return token(); }
  bool binary(binary_t& /*unused*/) override { return value(); }
  bool start_object(size_t /*unused*/) override { return enter(); }
  bool start_array(size_t /*unused*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool key(string_t& key) override {
    stretch_ = position();
    mark(step_to(key));
    levels_.back().keys.emplace_back(key, line_);
    return true;
  }

  // The library's message names a token. The usual slips get their cause instead.
  bool parse_error(size_t end, const std::string& /*unused*/, const json::exception& error) override {
    const size_t at = std::min(end - 1, text_.size());
    const std::string_view rest = text_.substr(at);
    const size_t before = text_.substr(0, at).find_last_not_of(kSpace);
    const auto refuse = [&](size_t place, std::string_view cause) {
      document_.fail(line_at(place), fmt::format("not valid JSON: {}", cause));
    };
    if (rest.empty() && before == text_.npos) refuse(at, "it is empty");
    if (rest.starts_with("```")) refuse(at, "remove the code fence, ```");
    if (rest.starts_with('\'') || rest.starts_with("\u201c"))
      refuse(at, "strings take straight double quotes");
    if (before != text_.npos && text_[before] == ',' && (rest.starts_with('}') || rest.starts_with(']'))) {
      refuse(before, fmt::format("remove the comma before {}", rest[0]));
    }
    std::string message = std::string(std::strchr(error.what(), ' ') + 1).substr(0, 300);
    std::ranges::replace_if(
        message, [](unsigned char c) { return c > '~'; }, '?');  // It can split a character.
    if (message.find(" at line ") == message.npos) refuse(at, message);
    throw InputError(fmt::format("{}not valid JSON: {}", document_.source_, message));
  }

 private:
  struct Level {
    size_t id;
    std::vector<std::pair<std::string, size_t>> keys;  // With their lines.
    std::string step;
    size_t count = 0;
  };

  size_t position() const { return gptr() - eback(); }

  int_type underflow() override {
    if (position() == text_.size()) return traits_type::eof();
    if (position() - stretch_ >= kMaxStretch) {
      document_.fail(line(),
                     fmt::format("a string, a comment or a gap is longer than {} MiB", kMaxStretch >> 20));
    }
    setg(eback(), gptr(), eback() + std::min(text_.size(), stretch_ + kMaxStretch));
    return traits_type::to_int_type(*gptr());
  }

  // Places only move forward.
  size_t line_at(size_t place) {
    for (; counted_ < place; ++counted_) line_ += text_[counted_] == '\n' ? 1 : 0;
    return line_;
  }

  // The lexer stands one character past a number, and that can be a line's end.
  size_t line() { return line_at(position() - 1); }

  void mark(std::string step) {
    document_.lines_.emplace_back(id_of(levels_.back().id, step), line());
    levels_.back().step = std::move(step);
  }

  bool value() {
    if (levels_.empty()) {
      document_.lines_.emplace_back(0, line());
    } else if (levels_.back().keys.empty()) {
      mark(step_to(levels_.back().count++));
    }
    if (document_.lines_.size() > kMaxValues)
      fail(line(), fmt::format("a file holds at most {} values", kMaxValues));
    return true;
  }

  bool token() {
    stretch_ = position();
    return value();
  }

  bool enter() {
    value();
    if (levels_.size() == kMaxDepth) fail(line(), fmt::format("nested deeper than {} levels", kMaxDepth));
    levels_.push_back({document_.lines_.back().first});
    return true;
  }

  bool leave() {
    auto& keys = levels_.back().keys;
    std::ranges::sort(keys);
    const auto twice =
        std::ranges::adjacent_find(keys, {}, [](const auto& key) -> const auto& { return key.first; });
    if (twice != keys.end()) {
      levels_.back().step = step_to(twice->first);
      fail(twice[1].second, "this key is given twice");
    }
    levels_.pop_back();
    return true;
  }

  [[noreturn]] void fail(size_t line, std::string_view problem) const {
    std::string path = "$";
    for (const Level& level : levels_) path += level.step;
    document_.fail(line, fmt::format("{}: {}", path, problem));
  }

  Document& document_;
  std::string_view text_;
  size_t stretch_ = 0;  // Where the last string or number ended.
  std::vector<Level> levels_;
  size_t counted_ = 0;
  size_t line_ = 1;
};

Document::Document(std::string_view text, const std::string& source)
    : source_(source.empty() ? "" : source + ": "),
      one_line_(text.find('\n') >= text.find_last_not_of(kSpace)) {
  if (text.size() > kMaxJsonBytes) {
    throw InputError(fmt::format("{}larger than the limit of {} MiB", source_, kMaxJsonBytes >> 20));
  }
  // The JSON library would take it for the end, and ignore the rest.
  if (const size_t nul = text.find('\0'); nul != text.npos) {
    throw InputError(fmt::format("{}not valid JSON: byte {} is NUL; expected UTF-8 text", source_, nul + 1));
  }
  Checker(*this, text).run();
  std::ranges::sort(lines_);
  root_ = std::make_unique<json>(json::parse(text, nullptr, true, /*ignore_comments=*/true));
}

Document::~Document() = default;

size_t Document::id_of(size_t parent, std::string_view step) {
  return XXH3_64bits_withSeed(step.data(), step.size(), parent);
}

size_t Document::line_of(size_t id) const {
  return std::ranges::lower_bound(lines_, std::pair<size_t, size_t>(id, 0))->second;
}

void Document::fail(size_t line, std::string_view problem) const {
  throw InputError(fmt::format("{}{}{}", source_, problem, one_line_ ? "" : fmt::format(" (line {})", line)));
}

}  // namespace jit
