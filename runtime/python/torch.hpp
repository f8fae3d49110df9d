#pragma once

#include <cstdint>
#include <string_view>

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>
#include <jit/error.hpp>

// What DLPack does not say about a PyTorch tensor. The extension links to no PyTorch, so it asks in Python.
namespace jit::python {

// The tensor's value is not what its memory holds, so no kernel may read or write it.
struct NotInMemory : InputError {
  using InputError::InputError;
};

enum class TensorKind : std::uint8_t {
  foreign,  // Another library's.
  plain,
  wrapper,  // A subclass that computes its own value, as DTensor does.
};

TensorKind kind_of(nanobind::handle type);

// Throws NotInMemory for a plain tensor that is negated lazily or has no storage behind it.
void require_in_memory(std::string_view name, nanobind::handle tensor, const DLTensor& raw);

// Advances the tensor's version, as an in-place operation does.
void count_write(nanobind::handle tensor);

}  // namespace jit::python
