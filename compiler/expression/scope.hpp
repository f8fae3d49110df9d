#pragma once

#include <string>
#include <vector>

#include "compiler/expression/expression.hpp"
#include "compiler/spec/reader.hpp"

namespace jit {

// The names that an op's expressions may use. Those that the op hands over take the first slots, and the keys
// of "inputs" the rest.
class Scope {
 public:
  static constexpr size_t kMostInputs = 8;

  Scope(const SpecReader& spec, const Words& own);

  Words names() const { return {names_.begin(), names_.end()}; }
  Expression read(const Node& node) const;
  // Refuses an input that none of these uses. `users` is what the message calls them.
  void check_inputs_used(std::initializer_list<Expression> expressions, std::string_view users) const;

 private:
  Node inputs_;
  size_t first_input_;
  std::vector<std::string> names_;
};

// The operands under "inputs", each in this shape, with a stride of 0 where it is broadcast. `what` is what
// messages call the shape.
std::vector<Operand> read_broadcast_inputs(SpecReader& spec, const Shape& shape, std::string_view what);

}  // namespace jit
