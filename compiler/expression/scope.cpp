#include "compiler/expression/scope.hpp"

#include <algorithm>

#include <fmt/format.h>
#include <jit/error.hpp>

namespace jit {

Scope::Scope(const SpecReader& spec, const Words& own)
    : inputs_(spec["inputs"]), first_input_(own.size()), names_(own.begin(), own.end()) {
  const std::vector<std::string> given = inputs_.keys();
  if (given.size() > kMostInputs) inputs_.fail(fmt::format("there are at most {} inputs", kMostInputs));
  for (const std::string& name : given) {
    check_name(inputs_[name], name);
    if (std::ranges::count(names_, name) != 0 || spec.is_key(name))
      inputs_[name].fail("the op has a value or a key of this name: give the input another");
    names_.push_back(name);
  }
}

Expression Scope::read(const Node& node) const {
  const std::string& text = node.string();
  try {
    return Expression::parse(text, names());
  } catch (const InputError& error) {
    node.fail(error.what());
  }
}

void Scope::check_inputs_used(std::initializer_list<Expression> expressions, std::string_view users) const {
  for (size_t slot = first_input_; slot < names_.size(); ++slot) {
    if (std::ranges::none_of(expressions, [&](const Expression& one) { return one.uses(slot); }))
      inputs_[names_[slot]].fail(fmt::format("{} does not use this input", users));
  }
}

std::vector<Operand> read_broadcast_inputs(SpecReader& spec, const Shape& shape, std::string_view what) {
  const auto rank = static_cast<int>(shape.size());
  std::vector<Operand> inputs;
  for (const std::string& name : spec["inputs"].keys()) {
    const Operand given = spec.operand(name, {.dtypes = kFloatTypes, .max_rank = rank, .within = "inputs"});
    Operand& input = inputs.emplace_back(given.with_rank(rank));
    for (int axis = 0; axis < rank; ++axis) {
      if (input.shape[axis] == 1) {
        input.strides[axis] = 0;
      } else if (input.shape[axis] != shape[axis]) {
        spec["inputs"][name]["shape"].fail(
            fmt::format("this does not broadcast to {}, [{}]", what, text(shape, spec.dims())));
      }
    }
    input.shape = shape;
  }
  return inputs;
}

}  // namespace jit
