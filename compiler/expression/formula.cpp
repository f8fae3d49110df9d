#include "compiler/expression/formula.hpp"

#include <algorithm>

#include <fmt/format.h>
#include <jit/error.hpp>

#include "compiler/spec/reader.hpp"

namespace jit {
namespace {

constexpr std::string_view kSwiglu = "silu(gate) * up";

Expression read_expression(const Node& node, const Words& names) {
  const std::string& text = node.string();
  try {
    return Expression::parse(text, names);
  } catch (const InputError& error) {
    node.fail(error.what());
  }
}

}  // namespace

Formula Formula::read(SpecReader& spec, const std::string& key, std::string_view own, const Extent& merged,
                      std::string_view axis, Default fallback) {
  const Node given = spec["inputs"];
  const std::vector<std::string> input_names = given.keys();
  if (input_names.size() > kMostInputs) given.fail(fmt::format("there are at most {} inputs", kMostInputs));
  Words names = {own, "gate", "up"};
  for (const std::string& name : input_names) {
    check_name(given[name], name);
    if (std::ranges::count(names, name) != 0 || spec.is_key(name))
      given[name].fail("the op has a value or a key of this name: give the input another");
    names.push_back(name);
  }

  Formula formula;
  const bool activated = spec["activation"] && spec["activation"].word({"none", "swiglu"}) == 1;
  const Node node = spec[activated ? "activation" : key];
  if (activated && spec[key])
    node.fail(fmt::format(R"(this means "{}": give either this or "{}")", kSwiglu, key));
  if (activated || (!node && fallback == Default::swiglu)) {
    formula.expression = Expression::parse(kSwiglu, names);
  } else if (node) {
    formula.expression = read_expression(node, names);
  }

  const Expression& expression = formula.expression;
  formula.gated = expression.uses(kGate) || expression.uses(kUp);
  if (formula.gated && expression.uses(kOwn))
    node.fail(fmt::format("use either {} or its halves, gate and up", own));
  if (formula.gated && merged.known_divisor(spec.dims()) % 2 != 0) {
    node.fail(fmt::format("gate and up share {}, so {} must be even{}", axis, merged.text(spec.dims()),
                          merged.constant() ? "" : R"(; promise that with "multiple_of")"));
  }
  for (size_t slot = kFirstInput; slot < names.size(); ++slot) {
    if (!expression.uses(slot))
      given[names[slot]].fail(fmt::format(R"(the "{}" does not use this input)", key));
  }

  const std::string text = expression.text(names);
  if (text == (fallback == Default::swiglu ? kSwiglu : own)) return formula;
  if (text == kSwiglu) {
    spec.record("activation", std::string("swiglu"));  // Released specs have their hash from this form.
  } else {
    spec.record(key, text);
  }
  return formula;
}

void Formula::read_inputs(SpecReader& spec, const Shape& result) {
  const auto rank = static_cast<int>(result.size());
  for (const std::string& name : spec["inputs"].keys()) {
    const Operand given = spec.operand(name, {.dtypes = kFloatTypes, .max_rank = rank, .within = "inputs"});
    Operand& input = inputs.emplace_back(given.with_rank(rank));
    for (int axis = 0; axis < rank; ++axis) {
      if (input.shape[axis] == 1) {
        input.strides[axis] = 0;
      } else if (input.shape[axis] != result[axis]) {
        spec["inputs"][name]["shape"].fail(
            fmt::format("this does not broadcast to the result's shape, [{}]", text(result, spec.dims())));
      }
    }
    input.shape = result;
  }
}

}  // namespace jit
