#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <tuple>

#include <jit/spec.hpp>

#include "compiler/op.hpp"

namespace jit {

// Measured winners, by name, that take precedence over the planner's scores.
class Tuning {
 public:
  static Tuning read(const std::filesystem::path& file);
  std::string json() const;

  // Empty if there is none.
  std::string choice(const Spec& spec, Target target, RowRange rows) const;
  void choose(const Spec& spec, Target target, RowRange rows, std::string plan);

 private:
  // The spec's hash, the target and the first row of the range.
  std::map<std::tuple<std::string, Target, i64>, std::string> choices_;
};

}  // namespace jit
