#pragma once

#include <cstdint>
#include <optional>

#include <nanobind/nanobind.h>
#include <jit/kernel.hpp>

namespace jit::python {

// Launches on the tensors' device and, unless one is given, on its current stream. None stands for no tensor.
void launch(const Kernel& kernel, std::optional<std::uintptr_t> stream, nanobind::handle workspace,
            int max_sms, bool overlap, const nanobind::kwargs& tensors);

// The same for the package's functions. Their tensors have been through `signature`, or are new, and they
// count their own writes.
void launch_checked(const Kernel& kernel, const nanobind::dict& tensors, nanobind::handle workspace,
                    bool overlap);

// Everything about these tensors that can bear on a spec: device, dtype, shape, strides and alignment.
nanobind::bytes signature(const nanobind::dict& tensors);

}  // namespace jit::python
