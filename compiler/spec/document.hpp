#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <nlohmann/json_fwd.hpp>

namespace jit {

inline constexpr size_t kMaxJsonBytes = 16 << 20;

// Stops a little past the limit, since a device or a pipe need not end.
std::string read_json_text(const std::filesystem::path& file);

// For messages: a value, cut short, and one step of a path.
std::string shown(const nlohmann::json& value);
std::string step_to(std::string_view key);
std::string step_to(size_t index);

// A user's JSON, parsed, with the line of each value.
class Document {
 public:
  // Refuses repeated keys, and text past the limits on size and nesting.
  Document(std::string_view text, const std::string& source);
  ~Document();

  const nlohmann::json& root() const { return *root_; }
  const std::string& source() const { return source_; }

  // The JSON library keeps no positions, so lines are filed under a hash of the path. The root's is 0.
  static size_t id_of(size_t parent, std::string_view step);
  size_t line_of(size_t id) const;

  [[noreturn]] void fail(size_t line, std::string_view problem) const;

 private:
  class Checker;

  std::string source_;
  bool one_line_;
  std::vector<std::pair<size_t, size_t>> lines_;  // Sorted.
  std::unique_ptr<nlohmann::json> root_;
};

}  // namespace jit
