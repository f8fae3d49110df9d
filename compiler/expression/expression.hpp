#pragma once

#include <string>
#include <variant>
#include <vector>

#include "compiler/expression/functions.hpp"
#include "compiler/spec/words.hpp"

namespace jit {

// A tree, as a list in which each node follows its arguments. The last is the root.
struct Expression {
  static constexpr size_t kMostCharacters = 4096, kMostOperations = 256, kMostDepth = 64;

  struct Variable {
    size_t slot = 0;  // Its place among the names.
  };
  struct Call {
    const Function* function = nullptr;
    std::vector<size_t> arguments;  // Places in `nodes`.
  };

  std::vector<std::variant<Variable, float, Call>> nodes;

  // Throws an InputError that gives the column and the cause.
  static Expression parse(std::string_view text, const Words& names);

  // With single spaces and no spare brackets. It parses to the same tree.
  std::string text(const Words& names) const;
  bool uses(size_t slot) const;
  // A GPU's quick division may give 2.9999998 for 144 / 48. This makes whole quotients exact, at some cost.
  // `parse` does it to an expression that has `floor`.
  void divide_exactly();
};

}  // namespace jit
