#include "compiler/expression/formula.hpp"

#include <fmt/format.h>

#include "compiler/expression/scope.hpp"

namespace jit {
namespace {

constexpr std::string_view kSwiglu = "silu(gate) * up";

}  // namespace

Formula Formula::read(SpecReader& spec, const std::string& key, std::string_view own, const Extent& merged,
                      std::string_view axis, Default fallback) {
  const Scope scope(spec, {own, "gate", "up"});
  const Words names = scope.names();
  Formula formula;
  const bool activated = spec["activation"] && spec["activation"].word({"none", "swiglu"}) == 1;
  const Node node = spec[activated ? "activation" : key];
  if (activated && spec[key])
    node.fail(fmt::format(R"(this means "{}": give either this or "{}")", kSwiglu, key));
  if (activated || (!node && fallback == Default::swiglu)) {
    formula.expression = Expression::parse(kSwiglu, names);
  } else if (node) {
    formula.expression = scope.read(node);
  }

  const Expression& expression = formula.expression;
  formula.gated = expression.uses(kGate) || expression.uses(kUp);
  if (formula.gated && expression.uses(kOwn))
    node.fail(fmt::format("use either {} or its halves, gate and up", own));
  if (formula.gated && merged.known_divisor(spec.dims()) % 2 != 0) {
    node.fail(fmt::format("gate and up share {}, so {} must be even{}", axis, merged.text(spec.dims()),
                          merged.constant() ? "" : R"(; promise that with "multiple_of")"));
  }
  scope.check_inputs_used({expression}, fmt::format(R"(the "{}")", key));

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
  inputs = read_broadcast_inputs(spec, result, "the result's shape");
}

}  // namespace jit
