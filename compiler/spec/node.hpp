#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "compiler/spec/extent.hpp"
#include "compiler/spec/words.hpp"

namespace jit {

class Document;

// A place in a user's JSON, which may be absent. Every accessor throws an InputError that gives the
// path, the value, what is allowed and the line.
class Node {
 public:
  // Refuses repeated keys, and text past the limits on size and nesting.
  static Node parse(std::string_view text, const std::string& source = "");
  static Node read(const std::filesystem::path& file);

  explicit operator bool() const { return value_ != nullptr; }
  bool is_string() const;
  bool is_array() const;
  bool is_object() const;

  Node operator[](std::string_view key) const;
  std::vector<std::string> keys() const;
  void allow_keys(const Words& allowed) const;
  std::vector<Node> items(size_t min_count, size_t max_count) const;

  i64 integer(i64 min, i64 max) const;
  i64 integer_or(i64 fallback, i64 min, i64 max) const { return *this ? integer(min, max) : fallback; }
  // A finite, non-negative float32.
  float magnitude() const;
  bool flag(bool fallback = false) const;
  const std::string& string() const;
  size_t word(const Words& words) const;

  // The enumerator whose position is that of this word in `words`.
  template <class Enum>
  Enum word_or(Enum fallback, const Words& words) const {
    return *this ? static_cast<Enum>(word(words)) : fallback;
  }

  // The file and the path, as messages begin.
  std::string place() const;
  [[noreturn]] void fail(std::string_view problem) const;

 private:
  Node child(const nlohmann::json* value, const std::string& step) const;

  std::shared_ptr<const Document> document_;
  const nlohmann::json* value_ = nullptr;
  std::string path_;
  size_t id_ = 0;
  size_t line_ = 0;  // If the value is absent, that of what should hold it.
};

}  // namespace jit
