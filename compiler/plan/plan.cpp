#include "compiler/plan/plan.hpp"

#include <fmt/format.h>

namespace jit {

void Launch::declare(std::string_view type, std::string_view name, std::string_view value) {
  members.push_back(fmt::format("static constexpr {} {} = {};", type, name, value));
}

void Launch::constant(std::string_view name, float value) {
  declare("float", name, fmt::format("{:.8e}f", value));  // Nine digits name a float32 exactly.
}

void Launch::enumerator(std::string_view name, std::string_view type, std::string_view value) {
  declare(type, name, fmt::format("{}::{}", type, value));
}

void Launch::type(std::string_view name, DType dtype) {
  members.push_back(fmt::format("using {} = {};", name, name_of(dtype)));
}

void Launch::extent(std::string_view name, const Extent& value) {
  members.push_back(fmt::format("KJ_FN i64 {}() const {{ return {}; }}", name, value.code()));
}

void Launch::view(std::string_view name, const Operand& operand) {
  const auto element =
      fmt::format("{}{}", operand.access == Access::read ? "const " : "", name_of(operand.dtype));
  members.push_back(fmt::format(
      "KJ_FN View<{0}, {1}> {2}() const {{ return {{({0}*)data[{3}], {{{4}}}, {{{5}}}}}; }}", element,
      operand.rank(), name, operand.index, text(operand.shape, {}), text(operand.strides, {})));
}

}  // namespace jit
