#include "runtime/python/shapes.hpp"

#include <nanobind/stl/string_view.h>

#include "compiler/spec/parsed.hpp"

namespace jit::python {
namespace {

namespace nb = nanobind;

struct PythonArithmetic {
  static nb::object number(i64 value) { return nb::int_(value); }
  static nb::object times(const nb::object& a, const nb::object& b) { return a * b; }
  static nb::object ceil_div(const nb::object& value, i64 divisor) {
    return (value + number(divisor - 1)).floor_div(number(divisor));
  }
};

nb::list output_shapes(std::string_view text, const nb::dict& sizes) {
  const Spec spec = Spec::parse(text);
  std::vector<nb::object> dims;
  for (const Dim& dim : spec.parsed().dims) dims.emplace_back(sizes[dim.name.c_str()]);
  nb::list outputs;
  for (const Operand& operand : spec.parsed().operands) {
    if (operand.access != Access::write) continue;
    nb::list shape;
    for (const Extent& extent : operand.shape) shape.append(extent.evaluate_with<PythonArithmetic>(dims));
    outputs.append(nb::make_tuple(operand.name.c_str(), name_of(operand.dtype), shape));
  }
  return outputs;
}

}  // namespace

void bind_shapes(nb::module_& module) {
  module.def("output_shapes", &output_shapes, nb::arg("spec"), nb::arg("sizes"));
}

}  // namespace jit::python
