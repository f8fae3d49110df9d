#include "compiler/spec/node.hpp"

#include <cerrno>
#include <cmath>
#include <cstring>
#include <fstream>
#include <set>

#include <fmt/format.h>
#include <jit/error.hpp>
#include <nlohmann/json.hpp>

namespace jit {
namespace {

using nlohmann::json;

constexpr size_t kMaxBytes = 8 << 20;
constexpr size_t kMaxDepth = 32;
constexpr size_t kMaxValues = 1'000'000;

std::string shown(const json& value) {
  constexpr size_t kLongest = 80;
  const std::string text = value.dump(-1, ' ', /*ensure_ascii=*/true);
  return text.size() > kLongest ? text.substr(0, kLongest) + "..." : text;
}

std::string step_to(std::string_view key) {
  const std::string quoted = shown(key);
  return quoted.size() == key.size() + 2 ? fmt::format(".{}", key) : fmt::format("[{}]", quoted);
}

// A pass ahead of the real parse, which would keep the last of two equal keys in silence.
class Checker : public json::json_sax_t {
 public:
  explicit Checker(std::string source) : source_(std::move(source)) {}

  bool null() override { return value(); }
  bool boolean(bool /*unused*/) override { return value(); }
  bool number_integer(number_integer_t /*unused*/) override { return value(); }
  bool number_unsigned(number_unsigned_t /*unused*/) override { return value(); }
  bool number_float(number_float_t /*unused*/, const string_t& /*unused*/) override { return value(); }
  bool string(string_t& /*unused*/) override { return value(); }
  bool binary(binary_t& /*unused*/) override { return value(); }
  bool start_object(size_t /*unused*/) override { return enter(); }
  bool start_array(size_t /*unused*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool key(string_t& key) override {
    levels_.back().key = key;
    if (!levels_.back().keys.insert(key).second) fail("this key is given twice");
    return true;
  }

  bool parse_error(size_t /*unused*/, const std::string& /*unused*/, const json::exception& error) override {
    const std::string_view message = error.what();
    throw InputError(
        fmt::format("{}not valid JSON: {:.300}", source_, message.substr(message.find(' ') + 1)));
  }

 private:
  struct Level {
    std::set<std::string> keys;
    std::string key;
    size_t count = 0;
  };

  bool value() {
    if (!levels_.empty()) ++levels_.back().count;
    if (++values_ > kMaxValues) fail(fmt::format("a file holds at most {} values", kMaxValues));
    return true;
  }

  bool enter() {
    value();
    if (levels_.size() == kMaxDepth) fail(fmt::format("nested deeper than {} levels", kMaxDepth));
    levels_.emplace_back();
    return true;
  }

  bool leave() {
    levels_.pop_back();
    return true;
  }

  [[noreturn]] void fail(std::string_view problem) const {
    std::string path = "$";
    for (const Level& level : levels_) {
      path += level.keys.empty() ? fmt::format("[{}]", level.count - 1) : step_to(level.key);
    }
    throw InputError(fmt::format("{}{}: {}", source_, path, problem));
  }

  std::string source_;
  std::vector<Level> levels_;
  size_t values_ = 0;
};

}  // namespace

Node Node::parse(std::string_view text, const std::string& source) {
  Node root;
  root.source_ = source.empty() ? "" : source + ": ";
  root.path_ = "$";
  if (text.size() > kMaxBytes) {
    throw InputError(fmt::format("{}larger than the limit of {} MiB", root.source_, kMaxBytes >> 20));
  }
  // The JSON library would take it for the end, and ignore the rest.
  if (const size_t nul = text.find('\0'); nul != std::string_view::npos) {
    throw InputError(
        fmt::format("{}not valid JSON: byte {} is NUL; expected UTF-8 text", root.source_, nul + 1));
  }
  Checker checker(root.source_);
  json::sax_parse(text, &checker, json::input_format_t::json, /*strict=*/true, /*ignore_comments=*/true);
  root.value_ = std::make_shared<json>(json::parse(text, nullptr, true, /*ignore_comments=*/true));
  return root;
}

Node Node::read(const std::filesystem::path& file) {
  std::ifstream stream(file, std::ios::binary);
  std::string text;
  for (char chunk[1 << 16]; stream && text.size() <= kMaxBytes;) {
    text.append(chunk, stream.read(chunk, sizeof chunk).gcount());
  }
  if (!stream && !stream.eof()) throw InputError(fmt::format("{}: {}", file.string(), std::strerror(errno)));
  return parse(text, file.string());
}

bool Node::is_string() const { return value_ && value_->is_string(); }
bool Node::is_array() const { return value_ && value_->is_array(); }
bool Node::is_object() const { return value_ && value_->is_object(); }

Node Node::child(const json* value, const std::string& step) const {
  Node node = *this;
  node.value_ = {value_, value};
  node.path_ += step;
  return node;
}

Node Node::operator[](std::string_view key) const {
  if (value_ && !is_object()) fail("expected an object");
  const std::string name(key);
  return child(value_ && value_->contains(name) ? &value_->at(name) : nullptr, step_to(key));
}

std::vector<std::string> Node::keys() const {
  if (!value_) return {};
  if (!is_object()) fail("expected an object");
  std::vector<std::string> keys;
  for (const auto& member : value_->items()) keys.push_back(member.key());
  return keys;
}

void Node::allow_keys(const Words& allowed) const {
  for (const std::string& key : keys()) {
    if (std::ranges::count(allowed, key) == 0) (*this)[key].fail("unknown key; " + suggest(key, allowed));
  }
}

std::vector<Node> Node::items(size_t min_count, size_t max_count) const {
  if (!is_array() || value_->size() < min_count || value_->size() > max_count) {
    fail(min_count == max_count ? fmt::format("expected a list of {}", min_count)
                                : fmt::format("expected a list of {} to {} entries", min_count, max_count));
  }
  std::vector<Node> items;
  for (const json& item : *value_) items.push_back(child(&item, fmt::format("[{}]", items.size())));
  return items;
}

i64 Node::integer(i64 min, i64 max) const {
  // Every limit is below 2^53, so a double holds what passes exactly.
  const double number = value_ && value_->is_number() ? value_->get<double>() : NAN;
  if (number != std::floor(number) || number < static_cast<double>(min) ||
      number > static_cast<double>(max)) {
    fail(fmt::format("expected a whole number from {} to {}", min, max));
  }
  return static_cast<i64>(number);
}

float Node::magnitude() const {
  // Where rounding reaches infinity. The largest float32 prints as a little more than itself.
  constexpr double kOverflow = 0x1.ffffffp127;
  const double number = value_ && value_->is_number() ? value_->get<double>() : -1;
  if (number < 0 || number >= kOverflow) fail("expected a float32 of 0 or more");
  return std::abs(static_cast<float>(number));
}

bool Node::flag(bool fallback) const {
  if (value_ && !value_->is_boolean()) fail("expected true or false");
  return value_ ? value_->get<bool>() : fallback;
}

const std::string& Node::string() const {
  if (!is_string()) fail("expected a string");
  return value_->get_ref<const std::string&>();
}

size_t Node::word(const Words& words) const {
  const std::string typed = is_string() ? string() : "";
  if (const auto index = find_word(typed, words)) return *index;
  fail(suggest(typed, words));
}

void Node::fail(std::string_view problem) const {
  throw InputError(fmt::format("{} is {}: {}", place(), value_ ? shown(*value_) : "missing", problem));
}

}  // namespace jit
