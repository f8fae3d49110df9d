#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include <nanobind/nanobind.h>

#include "runtime/dlpack.hpp"

namespace jit::python {

namespace nb = nanobind;

// A Python tensor, seen through DLPack. It is valid while the GIL is held and the tensor is left alone.
class Borrowed {
 public:
  enum class Gate : std::uint8_t { pending, passed };

  // Every tensor enters here, and one whose value is not its memory is refused. `name` is for messages.
  Borrowed(std::string_view name, nb::handle object, Gate gate = Gate::pending);

  const DLTensor& raw() const { return raw_; }
  Tensor tensor() const;
  // The stream on which the tensor's framework would now run work for its device.
  Stream current_stream() const;

 private:
  void describe();

  std::string_view name_;
  nb::handle object_;
  const DLPackExchangeAPI* api_ = nullptr;
  DLTensor raw_;
  nb::object capsule_;  // Owns what `raw_` points to, if there is no `api_`.
};

bool is_torch(nb::handle tensor);

}  // namespace jit::python
