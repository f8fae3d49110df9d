#include "compiler/emit/members.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "compiler/emit/mma.hpp"

namespace jit {
namespace {

// Nine digits name a float32 exactly.
std::string literal(float value) { return fmt::format("{:.8e}f", value); }

std::string view(const Operand& operand) {
  const auto element =
      fmt::format("{}{}", operand.access == Access::read ? "const " : "", name_of(operand.dtype));
  return fmt::format("View<{0}, {1}>{{({0}*)data[{2}], {{{3}}}, {{{4}}}}}", element, operand.rank(),
                     operand.index, text(operand.shape, {}), text(operand.strides, {}));
}

struct NodeCode {
  std::string operator()(Expression::Variable variable) const {
    return fmt::format("values[{}]", variable.slot);
  }
  std::string operator()(float number) const { return literal(number); }
  std::string operator()(const Expression::Call& call) const {
    return fmt::format("fn::{}(t{})", call.function->name, fmt::join(call.arguments, ", t"));
  }
};

struct Declaration {
  std::string_view name;
  bool has_dims;

  std::string constant(std::string_view type, std::string_view value) const {
    return fmt::format("static constexpr {} {} = {};", type, name, value);
  }

  std::string operator()(bool value) const { return constant("bool", value ? "true" : "false"); }
  std::string operator()(i64 value) const { return constant("int", std::to_string(value)); }
  std::string operator()(float value) const { return constant("float", literal(value)); }
  std::string operator()(const member::Enumerator& chosen) const {
    return constant(chosen.type, chosen.type + "::" + chosen.value);
  }
  std::string operator()(DType dtype) const { return fmt::format("using {} = {};", name, name_of(dtype)); }

  std::string operator()(const Extent& extent) const {
    return fmt::format("KJ_FN i64 {}() const {{ return {}; }}", name, extent.code());
  }

  std::string operator()(const Operand& operand) const {
    return fmt::format("KJ_FN auto {}() const {{ return {}; }}", name, view(operand));
  }

  std::string operator()(const member::Views& views) const {
    std::string body;
    for (size_t i = 1; i < views.size(); ++i)
      body += fmt::format("    if (which == {}) return {};\n", i, view(views[i]));
    return fmt::format("KJ_FN auto {}([[maybe_unused]] u32 which = 0) const {{\n{}    return {};\n  }}", name,
                       body, view(views.at(0)));
  }

  std::string operator()(const member::Part& part) const {
    return fmt::format(
        "struct {0} {{\n  void* const* data;\n  const i64* dim;\n{1}  }};\n"
        "  KJ_FN {0} {2}() const {{ return {{data, {3}}}; }}",
        part.type, declarations(part.members, true), name, has_dims ? "dim" : "nullptr");
  }

  std::string operator()(const member::Mma& mma) const { return mma_function(name, mma); }
  std::string operator()(const member::MmaGroup& group) const { return mma_function(name, group); }

  // From the tree alone: no character of the user's text gets here.
  std::string operator()(const Expression& expression) const {
    std::string body;
    for (size_t at = 0; const auto& node : expression.nodes)
      body += fmt::format("    const float t{} = {};\n", at++, std::visit(NodeCode(), node));
    return fmt::format("KJ_FN static float {}(const float* values) {{\n{}    return t{};\n  }}", name, body,
                       expression.nodes.size() - 1);
  }

  std::string operator()(const member::Inputs& inputs) const {
    std::string body;
    for (const auto& [operand, width, slot] : inputs)
      body += fmt::format("    visit({}, {}, Width<{}>());\n", slot, view(operand), width);
    return fmt::format("KJ_FN void {}(auto visit) const {{\n{}  }}", name, body);
  }
};

}  // namespace

std::string declarations(std::span<const Member> members, bool has_dims) {
  std::string text;
  for (const auto& [name, value] : members)
    text += fmt::format("  {}\n", std::visit(Declaration{name, has_dims}, value));
  return text;
}

}  // namespace jit
