#include "compiler/spec/node.hpp"

#include <cmath>

#include <fmt/format.h>
#include <jit/error.hpp>
#include <nlohmann/json.hpp>

#include "compiler/spec/document.hpp"

namespace jit {

using nlohmann::json;

Node Node::parse(std::string_view text, const std::string& source) {
  Node root;
  root.document_ = std::make_shared<Document>(text, source);
  root.value_ = &root.document_->root();
  root.path_ = "$";
  root.line_ = root.document_->line_of(root.id_);
  return root;
}

Node Node::read(const std::filesystem::path& file) { return parse(read_json_text(file), file.string()); }

bool Node::is_string() const { return value_ && value_->is_string(); }
bool Node::is_array() const { return value_ && value_->is_array(); }
bool Node::is_object() const { return value_ && value_->is_object(); }

Node Node::child(const json* value, const std::string& step) const {
  Node node = *this;
  node.value_ = value;
  node.path_ += step;
  node.id_ = Document::id_of(id_, step);
  if (value != nullptr) node.line_ = document_->line_of(node.id_);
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
  for (const json& item : *value_) items.push_back(child(&item, step_to(items.size())));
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

std::string Node::place() const { return document_->source() + path_; }

void Node::fail(std::string_view problem) const {
  document_->fail(line_, fmt::format("{} is {}: {}", path_, value_ ? shown(*value_) : "missing", problem));
}

}  // namespace jit
