#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include <jit/spec.hpp>

#include "compiler/plan/op.hpp"

namespace jit {

class Node;

// Measured winners, by name, that take precedence over the planner's scores.
class Tuning {
 public:
  static Tuning read(const std::filesystem::path& file);
  static Tuning parse(std::string_view text, const std::string& source);
  std::string json() const;
  size_t size() const;

  // The rows at which a choice for this spec ends, or after which one begins.
  std::vector<i64> row_limits(const Spec& spec, Target target) const;
  // The chosen_settings for a range that lies between two of those. Empty if there are none.
  std::string choice(const Spec& spec, Target target, RowRange rows) const;
  void choose(const Spec& spec, Target target, RowRange rows, std::string plan);
  // Takes the other's choices for the rows where it has none.
  void fill_from(Tuning other);
  void forget(const std::string& hash, Target target);

 private:
  static Tuning from(const Node& root);

  using Key = std::pair<std::string, Target>;  // With the spec's hash.
  struct Choice {
    i64 first_row = 0;
    std::optional<i64> last_row;  // Left out, it is that of the op's range. Format 1 has no other.
    std::string plan;
  };

  void put(const Key& key, Choice choice);
  std::span<const Choice> choices_for(const Spec& spec, Target target) const;

  std::map<Key, std::vector<Choice>> choices_;  // Where they overlap, the later one holds.
};

}  // namespace jit
