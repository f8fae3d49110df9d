#include "compiler/plan/in_place.hpp"

#include <algorithm>

namespace jit {
namespace {

struct InPlace {
  std::string_view op, output, other;
  bool single_value = false;
};

// In each, an element is written only after its last read, or both operands get the same value.
constexpr InPlace kInPlace[] = {
    {"kv_write", "q_out", "q"}, {"kv_write", "k_out", "k"},    {"kv_write", "v_out", "v"},
    {"moe", "out", "x"},        {"quantize", "residual", "x"}, {"quantize", "scale_t", "scale", true},
};

}  // namespace

bool works_in_place(const Spec::Parsed& spec, const Operand& output, const Operand& other) {
  return std::ranges::any_of(kInPlace, [&](const InPlace& pair) {
    return pair.op == spec.op_name && pair.output == output.name && pair.other == other.name &&
           size_of(output.dtype) == size_of(other.dtype) &&
           (!pair.single_value ||
            std::ranges::all_of(output.shape, [](const Extent& extent) { return extent.constant() == 1; }));
  });
}

}  // namespace jit
