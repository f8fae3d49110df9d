#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <tuple>

#include <jit/spec.hpp>

#include "compiler/op.hpp"

namespace jit {

class Node;

// Measured winners, by name, that take precedence over the planner's scores.
class Tuning {
 public:
  static Tuning read(const std::filesystem::path& file);
  static Tuning parse(std::string_view text, const std::string& source);
  std::string json() const;
  size_t size() const { return choices_.size(); }

  // Empty if there is none.
  std::string choice(const Spec& spec, Target target, RowRange rows) const;
  void choose(const Spec& spec, Target target, RowRange rows, std::string plan);
  // Takes those of the other's choices for which it has none.
  void fill_from(Tuning other) { choices_.merge(other.choices_); }
  void forget(const std::string& hash, Target target);

 private:
  static Tuning from(const Node& root);

  // The spec's hash, the target and the first row of the range.
  std::map<std::tuple<std::string, Target, i64>, std::string> choices_;
};

}  // namespace jit
