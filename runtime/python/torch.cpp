#include "runtime/python/torch.hpp"

#include <algorithm>
#include <span>

#include <fmt/format.h>

namespace jit::python {
namespace {

namespace nb = nanobind;

// Looked up once, since every call passes here. They are never released.
struct Torch {
  nb::handle modes_are_on, is_neg, is_neg_without_modes, storage_offset, increment_version;
};

const Torch& torch() {
  static Torch found;  // The GIL guards it. An initializer could deadlock, as an import releases the GIL.
  if (found.is_neg) return found;
  const auto keep = [](nb::object object) { return object.release(); };
  const nb::object torch = nb::module_::import_("torch");
  found = {keep(torch.attr("_C").attr("_is_torch_function_mode_enabled")),
           keep(torch.attr("Tensor").attr("is_neg")),
           keep(nb::module_::import_("kernjit._dlpack").attr("is_neg_without_modes")),
           keep(torch.attr("Tensor").attr("storage_offset")),
           keep(torch.attr("autograd").attr("graph").attr("increment_version"))};
  return found;
}

bool is_true(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result).is(Py_True);
}

bool is_neg(nb::handle tensor) {
  const Torch& api = torch();
  const bool modes = is_true(PyObject_CallNoArgs(api.modes_are_on.ptr()));
  return is_true(PyObject_CallOneArg((modes ? api.is_neg_without_modes : api.is_neg).ptr(), tensor.ptr()));
}

// PyTorch adds a view's offset to a null pointer too.
bool has_no_storage(nb::handle tensor, const DLTensor& raw) {
  constexpr std::uint64_t kLargestOffset = std::uint64_t{1} << 40;  // Most real addresses lie above it.
  const std::uint64_t address = reinterpret_cast<std::uintptr_t>(raw.data) + raw.byte_offset;
  return address < kLargestOffset && std::ranges::count(std::span(raw.shape, raw.ndim), 0) == 0 &&
         address == nb::cast<std::uint64_t>(torch().storage_offset(tensor)) * raw.dtype.bits / 8;
}

}  // namespace

TensorKind kind_of(nb::handle type) {
  const nb::object helpers = nb::module_::import_("kernjit._dlpack");
  if (!nb::cast<bool>(helpers.attr("is_torch")(type))) return TensorKind::foreign;
  return nb::cast<bool>(helpers.attr("is_wrapper")(type)) ? TensorKind::wrapper : TensorKind::plain;
}

void require_in_memory(std::string_view name, nb::handle tensor, const DLTensor& raw) {
  if (is_neg(tensor)) {
    throw NotInMemory(fmt::format(
        "{0} is a lazily negated view, whose memory has the opposite sign: pass {0}.resolve_neg()", name));
  }
  if (has_no_storage(tensor, raw)) {
    throw NotInMemory(fmt::format(
        "{} has no memory, as when its storage has been freed: expected a tensor that holds its values",
        name));
  }
}

void count_write(nb::handle tensor) { torch().increment_version(tensor); }

}  // namespace jit::python
