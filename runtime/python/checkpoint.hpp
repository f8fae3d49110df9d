#pragma once

#include <nanobind/nanobind.h>

namespace jit::python {

// Adds the reader of checkpoint formats. A format crosses as a dict, which Python can copy and pickle.
void bind_checkpoint(nanobind::module_& module);

}  // namespace jit::python
