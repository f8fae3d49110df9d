#include "runtime/python/checkpoint.hpp"

#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "runtime/checkpoint/declaration.hpp"
#include "runtime/checkpoint/json.hpp"

namespace jit::python {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

template <class AnyFormat, class Visit>
void for_each_field(AnyFormat& format, const Visit& visit) {
  visit("codes", format.codes);
  visit("block", format.block);
  visit("group", format.group);
  visit("zeros", format.zeros);
  visit("scale_dtype", format.scale_dtype);
  visit("layout", format.layout);
  visit("reordered", format.reordered);
  visit("scale_inv", format.scale_inv);
  visit("preset", format.preset);
  visit("columns", format.columns);
  visit("pow2", format.pow2);
  visit("scale_ub", format.scale_ub);
}

nb::dict as_dict(const Format& format) {
  nb::dict fields;
  for_each_field(format, [&](const char* name, const auto& value) { fields[name] = value; });
  return fields;
}

Format as_format(const nb::dict& fields) {
  Format format;
  for_each_field(format, [&]<class T>(const char* name, T& value) { value = nb::cast<T>(fields[name]); });
  return format;
}

nb::object declaration(std::string_view config, std::string_view hf_quant_config) {
  const Node node = find_declaration(parse_config(config, "config.json"),
                                     parse_config(hf_quant_config, "hf_quant_config.json"));
  if (!given(node)) return nb::none();
  const Declaration declared = read_declaration(node);
  nb::list groups;
  for (const Declaration::Group& group : declared.groups)
    groups.append(nb::make_tuple(as_dict(group.format), group.targets, group.experts_only));
  return nb::make_tuple(node.place(), declared.method, groups, declared.unquantized, declared.list_key,
                        declared.transposed_experts);
}

nb::list tensors(const nb::dict& format, const std::string& matrix, const std::vector<i64>& shape) {
  nb::list row;
  for (const StoredTensor& tensor : stored_tensors(as_format(format), matrix, shape))
    row.append(nb::make_tuple(tensor.role, tensor.names, tensor.dtypes, tensor.shapes));
  return row;
}

}  // namespace

void bind_checkpoint(nb::module_& module) {
  module.def("declaration", &declaration, "config"_a, "hf_quant_config"_a);
  module.def(
      "named_format", [](std::string_view recipe) { return as_dict(named_format(recipe, "recipe")); },
      "recipe"_a);
  module.def("stored_tensors", &tensors, "format"_a, "matrix"_a, "shape"_a);
  module.attr("bare_tensors") = bare_tensors();
  module.attr("harmless_tensors") = harmless_tensors();
}

}  // namespace jit::python
