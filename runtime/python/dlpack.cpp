#include "runtime/python/dlpack.hpp"

#include <unordered_map>
#include <utility>

#include <fmt/format.h>

#include "runtime/python/torch.hpp"

namespace jit::python {
namespace {

// DLPack's C exchange API, which describes a tensor without calling Python. Null if the type has none.
const DLPackExchangeAPI* exchange_api(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  auto* header =
      static_cast<DLPackExchangeAPIHeader*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  const auto* api = reinterpret_cast<const DLPackExchangeAPI*>(header);
  return api != nullptr && api->dltensor_from_py_object_no_sync != nullptr ? api : nullptr;
}

using TypeFacts = std::pair<const DLPackExchangeAPI*, TensorKind>;

TypeFacts facts_of(nb::handle type) {
  static std::unordered_map<PyObject*, TypeFacts> known;  // The GIL guards it.
  if (const auto found = known.find(type.ptr()); found != known.end()) return found->second;
  const TypeFacts facts = {exchange_api(type), kind_of(type)};
  type.inc_ref();  // So that no other type gets its address.
  return known[type.ptr()] = facts;
}

nb::object fallback(const char* function) { return nb::module_::import_("kernjit._dlpack").attr(function); }

}  // namespace

Borrowed::Borrowed(std::string_view name, nb::handle object, Gate gate) : name_(name), object_(object) {
  const auto [api, kind] = facts_of(object.type());
  api_ = api;
  if (kind == TensorKind::wrapper)
    throw NotInMemory(nb::str(fallback("wrapper_refusal")(std::string(name).c_str(), object)).c_str());
  try {
    describe();
  } catch (nb::python_error& cause) {
    nb::raise_from(
        cause, PyExc_ValueError,
        "%s is not a dense tensor in memory: expected a strided one, outside torch.func's transforms",
        std::string(name).c_str());
  }
  if (kind == TensorKind::plain && gate == Gate::pending) require_in_memory(name, object, raw_);
}

void Borrowed::describe() {
  if (api_ != nullptr) {
    if (api_->dltensor_from_py_object_no_sync(object_.ptr(), &raw_) != 0) throw nb::python_error();
    return;
  }
  if (!nb::hasattr(object_, "__dlpack__"))
    throw InputError(fmt::format("{} is a {}: expected a tensor", name_, nb::inst_name(object_).c_str()));
  const nb::object exported = fallback("export")(object_);
  capsule_ = exported[0];
  raw_ = static_cast<DLManagedTensor*>(nb::cast<nb::capsule>(capsule_).data("dltensor"))->dl_tensor;
  if (!exported[1].is_none()) raw_.dtype.code = nb::cast<std::uint8_t>(exported[1]);
}

Tensor Borrowed::tensor() const {
  if (const auto tensor = dlpack::tensor_of(name_, raw_)) return *tensor;
  dlpack::refuse_dtype(name_, nb::str(nb::getattr(object_, "dtype", nb::none())).c_str());
}

Stream Borrowed::current_stream() const {
  if (api_ == nullptr)
    return reinterpret_cast<Stream>(nb::cast<std::uintptr_t>(fallback("current_stream")(object_)));
  void* stream = nullptr;
  if (api_->current_work_stream(raw_.device.device_type, raw_.device.device_id, &stream) != 0)
    throw nb::python_error();
  return static_cast<Stream>(stream);
}

bool is_torch(nb::handle tensor) { return facts_of(tensor.type()).second != TensorKind::foreign; }

}  // namespace jit::python
