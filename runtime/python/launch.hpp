#pragma once

#include <nanobind/nanobind.h>
#include <jit/kernel.hpp>

namespace jit::python {

// Launches on the tensors' device and, unless one is given, on its current stream. None stands for no tensor.
// A keyword is an option unless it names an operand that `operands`, a dict or None, leaves out.
void launch(const Kernel& kernel, nanobind::handle operands, const nanobind::kwargs& keywords);

// The same for the package's functions. Their tensors have been through `signature`, or are new, and they
// count their own writes.
void launch_checked(const Kernel& kernel, const nanobind::dict& tensors, nanobind::handle workspace,
                    bool overlap);

// Everything about these tensors that can bear on a spec: device, dtype, shape, strides and alignment.
nanobind::bytes signature(const nanobind::dict& tensors);

}  // namespace jit::python
