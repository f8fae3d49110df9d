#pragma once

#include <nanobind/nanobind.h>

namespace jit::python {

// Adds `output_shapes`, which computes with any Python numbers and so also with torch.compile's symbols.
void bind_shapes(nanobind::module_& module);

}  // namespace jit::python
