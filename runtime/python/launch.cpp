#include "runtime/python/launch.hpp"

#include <algorithm>
#include <optional>
#include <vector>

#include <fmt/format.h>

#include "compiler/spec/parsed.hpp"
#include "runtime/launch/device.hpp"
#include "runtime/python/dlpack.hpp"
#include "runtime/python/torch.hpp"

namespace jit::python {
namespace {

std::string_view text_of(nb::handle key) {
  if (!nb::isinstance<nb::str>(key)) throw nb::type_error("an operand's name must be a str");
  return nb::borrow<nb::str>(key).c_str();
}

template <class Value>
Value option(std::string_view name, nb::handle given, std::string_view expected) {
  Value value{};
  if (nb::try_cast(given, value)) return value;
  throw nb::type_error(fmt::format("{} is {}: expected {}", name, nb::repr(given).c_str(), expected).c_str());
}

void enqueue(const Kernel& kernel, const nb::dict& tensors, Borrowed::Gate gate,
             std::optional<std::uintptr_t> stream, nb::handle workspace, LaunchOptions options) {
  std::vector<Argument> arguments;
  arguments.reserve(tensors.size());
  std::vector<Borrowed> held;  // An exporter may free what it lent as soon as it is handed back.
  held.reserve(tensors.size() + 1);
  dlpack::CommonDevice common;
  const auto borrow = [&](std::string_view name, nb::handle object) -> const Borrowed& {
    common.add(name, held.emplace_back(name, object, gate).raw());
    return held.back();
  };
  for (const auto [key, object] : tensors) {
    if (object.is_none()) continue;
    const std::string_view name = text_of(key);
    arguments.push_back({name, borrow(name, object).tensor()});
  }
  const int device = common.index_for(kernel);
  if (!workspace.is_none()) {
    const DLTensor& raw = borrow("workspace", workspace).raw();
    options.workspace = dlpack::data_of(raw);
    options.workspace_bytes = dlpack::bytes_of(raw);
  }
  auto* queue = reinterpret_cast<Stream>(stream.value_or(0));
  if (!stream && device != dlpack::kHost) queue = held[0].current_stream();

  const nb::gil_scoped_release released;  // A variant's first launch may compile it.
  const cuda::OnDevice on_device(device);
  kernel.launch(arguments, queue, options);
}

}  // namespace

void launch(const Kernel& kernel, nb::handle operands, const nb::kwargs& keywords) {
  nb::dict tensors;
  if (!operands.is_none()) tensors.update(operands);
  std::optional<std::uintptr_t> stream;
  nb::handle workspace = nb::none();
  LaunchOptions options;
  const auto& known = kernel.spec().parsed().operands;
  for (const auto [key, value] : keywords) {
    const std::string_view name = text_of(key);
    const bool passed = tensors.contains(key);
    const bool is_option = name == "stream" || name == "workspace" || name == "max_sms" || name == "overlap";
    if (!is_option || (!passed && std::ranges::count(known, name, &Operand::name) != 0)) {
      if (passed) throw InputError(fmt::format("{} is passed twice", name));
      tensors[key] = value;
    } else if (name == "stream") {
      if (!value.is_none()) stream = option<std::uintptr_t>(name, value, "a stream's handle, as an int");
    } else if (name == "workspace") {
      workspace = value;
    } else if (name == "max_sms") {
      options.max_sms = option<int>(name, value, "an int");
    } else {
      options.overlap = option<bool>(name, value, "a bool");
    }
  }
  enqueue(kernel, tensors, Borrowed::Gate::pending, stream, workspace, options);
  // Autograd relies on a tensor's version, and so does a later gemm with constant weights.
  for (const Operand& operand : known) {
    if (operand.access == Access::read) continue;
    const nb::object tensor = tensors[operand.name.c_str()];
    if (is_torch(tensor)) count_write(tensor);
  }
}

void launch_checked(const Kernel& kernel, const nb::dict& tensors, nb::handle workspace, bool overlap) {
  enqueue(kernel, tensors, Borrowed::Gate::passed, std::nullopt, workspace, {.overlap = overlap});
}

nb::bytes signature(const nb::dict& tensors) {
  std::vector<std::int64_t> words;
  words.reserve(16 * tensors.size());
  for (const auto [key, object] : tensors) {
    if (object.is_none()) {
      words.push_back(-1);
      continue;
    }
    const std::string_view name = text_of(key);
    const Borrowed borrowed(name, object);
    const DLTensor& raw = borrowed.raw();  // Of any dtype: a scale may yet be converted.
    words.insert(words.end(),
                 {raw.ndim, dlpack::device_of(name, raw), raw.dtype.code, raw.dtype.bits,
                  static_cast<int>(reinterpret_cast<std::uintptr_t>(dlpack::data_of(raw)) % 16)});
    words.insert(words.end(), raw.shape, raw.shape + raw.ndim);
    if (raw.strides != nullptr) words.insert(words.end(), raw.strides, raw.strides + raw.ndim);
  }
  return nb::bytes(words.data(), words.size() * sizeof(std::int64_t));
}

}  // namespace jit::python
