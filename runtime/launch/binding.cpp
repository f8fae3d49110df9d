#include "runtime/launch/binding.hpp"

#include <algorithm>
#include <bitset>
#include <cstring>
#include <memory>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "compiler/plan/in_place.hpp"
#include "compiler/spec/words.hpp"
#include "runtime/launch/footprint.hpp"

namespace jit {
namespace {

bool is_empty(const Tensor& tensor) { return std::ranges::find(tensor.shape, 0) != tensor.shape.end(); }

i64 stride_of(const Tensor& tensor, size_t axis) {
  if (tensor.strides.size() != 0) return tensor.strides[axis];
  i64 stride = 1;
  while (++axis < tensor.shape.size()) stride = saturating_product(stride, tensor.shape[axis]);
  return stride;
}

// Frameworks report any stride for an axis that is never stepped along.
bool stride_matters(const Tensor& tensor, size_t axis) { return tensor.shape[axis] > 1 && !is_empty(tensor); }

[[noreturn]] void refuse_overlap(std::string_view written, const Tensor& first, std::string_view other,
                                 const Tensor& second, bool allowed_in_place) {
  throw InputError(fmt::format(
      "{} at {} overlaps {} at {}: give {} memory of its own{}", written, first.data, other, second.data,
      written, allowed_in_place ? fmt::format(", or exactly the elements of {}", other) : ""));
}

void check_disjoint(const Spec::Parsed& spec, const Tensor* const* tensors, size_t workspace_bytes,
                    const LaunchOptions& options) {
  const size_t count = spec.operands.size();
  Footprint footprints[kMaxOperands];
  for (size_t i = 0; i < count; ++i) std::construct_at(&footprints[i], *tensors[i]);

  for (size_t i = 0; i < count; ++i) {
    const Operand& output = spec.operands[i];
    if (output.access == Access::read) continue;
    for (size_t j = 0; j < count; ++j) {
      const Operand& other = spec.operands[j];
      if (j >= i && other.access != Access::read) continue;  // Two outputs meet once.
      if (!footprints[i].intersects(footprints[j])) continue;
      const bool allowed = works_in_place(spec, output, other);
      if (!allowed || !footprints[i].coincides(footprints[j]))
        refuse_overlap(output.name, *tensors[i], other.name, *tensors[j], allowed);
    }
  }

  const auto used = static_cast<i64>(std::min(workspace_bytes, options.workspace_bytes));
  if (used == 0) return;
  const Tensor workspace{options.workspace, DType::e4m3, {used}};
  const Footprint scratch(workspace);
  for (size_t i = 0; i < count; ++i) {
    if (scratch.intersects(footprints[i]))
      refuse_overlap("the workspace", workspace, spec.operands[i].name, *tensors[i], false);
  }
}

}  // namespace

Binding::Binding(const Spec::Parsed& spec, const Workspace& workspace, std::span<const Argument> arguments,
                 const LaunchOptions& options)
    : spec_(spec), workspace_(workspace), options_(options) {
  if (options.max_sms < 0)
    throw InputError(fmt::format("max_sms is {}: expected 0 or more", options.max_sms));
  match(arguments);
  bind_dims();
  for (const Operand& operand : spec.operands) check(operand, *tensors_[operand.index]);
  check_disjoint(spec, tensors_, workspace.bytes(dims()), options);
}

const void* Binding::data(size_t index) const {
  const size_t operands = spec_.operands.size();
  if (index < operands) return tensors_[index]->data;
  return static_cast<const std::byte*>(options_.workspace) + workspace_.offset(index - operands, dims());
}

void Binding::match(std::span<const Argument> arguments) {
  for (const Argument& argument : arguments) {
    const auto operand = std::ranges::find(spec_.operands, argument.name, &Operand::name);
    if (operand == spec_.operands.end()) {
      Words names;
      for (const Operand& known : spec_.operands) names.push_back(known.name);
      throw InputError(
          fmt::format("the kernel has no operand \"{}\"; {}", argument.name, suggest(argument.name, names)));
    }
    if (tensors_[operand->index] != nullptr)
      throw InputError(fmt::format("{} is passed twice", operand->name));
    tensors_[operand->index] = &argument.tensor;
  }
  for (const Operand& operand : spec_.operands) {
    const Tensor* tensor = tensors_[operand.index];
    if (tensor == nullptr) throw InputError(fmt::format("the operand {} is not passed", operand.name));
    if (tensor->dtype != operand.dtype) {
      throw InputError(fmt::format("{} is {}: the spec says {}", operand.name, name_of(tensor->dtype),
                                   name_of(operand.dtype)));
    }
    if (tensor->shape.size() != operand.shape.size()) {
      throw InputError(fmt::format("{} has shape [{}]: the spec says [{}]", operand.name,
                                   fmt::join(tensor->shape, ", "), text(operand.shape, spec_.dims)));
    }
    if (tensor->strides.size() != 0 && tensor->strides.size() != tensor->shape.size()) {
      throw InputError(fmt::format("{} has {} strides for {} dimensions", operand.name,
                                   tensor->strides.size(), operand.rank()));
    }
  }
}

void Binding::bind_dims() {
  std::bitset<kMaxDims> bound;
  const auto bind = [&](const Extent& extent, i64 value) {
    const auto dim = extent.as_dim();
    if (!dim || bound[*dim]) return;
    check_dim(spec_.dims[*dim], value);
    dims_[*dim] = value;
    bound.set(*dim);
  };
  for (const Operand& operand : spec_.operands) {
    for (int axis = 0; axis < operand.rank(); ++axis)
      bind(operand.shape[axis], tensors_[operand.index]->shape[axis]);
  }
  if (bound.count() == spec_.dims.size()) return;

  for (const Operand& operand : spec_.operands) {
    const Tensor& tensor = *tensors_[operand.index];
    for (int axis = 0; axis < operand.rank(); ++axis) {
      if (stride_matters(tensor, axis)) bind(operand.strides[axis], stride_of(tensor, axis));
    }
  }
  for (size_t dim = 0; dim < spec_.dims.size(); ++dim) {
    if (!bound[dim]) dims_[dim] = spec_.dims[dim].multiple_of;
  }
}

void Binding::check(const Operand& operand, const Tensor& tensor) const {
  const auto refuse = [&](std::string_view what, auto given, const Shape& wanted) {
    const std::string symbolic = text(wanted, spec_.dims);
    const std::string bound = fmt::format("{}", fmt::join(evaluate(wanted, dims()), ", "));
    throw InputError(fmt::format("{} has {} [{}]: the spec says [{}]{}", operand.name, what,
                                 fmt::join(given, ", "), symbolic,
                                 bound == symbolic ? "" : fmt::format(", here [{}]", bound)));
  };
  const size_t rank = operand.shape.size();
  for (size_t axis = 0; axis < rank; ++axis) {
    if (tensor.shape[axis] != operand.shape[axis].evaluate(dims()))
      refuse("shape", tensor.shape, operand.shape);
  }
  if (is_empty(tensor)) return;

  i64 storage[Sizes::kMaxRank];
  const std::span strides(storage, rank);
  for (size_t axis = 0; axis < rank; ++axis) strides[axis] = stride_of(tensor, axis);
  for (size_t axis = 0; axis < rank; ++axis) {
    if (tensor.shape[axis] > 1 && strides[axis] != operand.strides[axis].evaluate(dims())) {
      refuse("strides", strides, operand.strides);
    }
  }
  if (span_of(tensor.shape, strides) > kMaxElements) {
    throw InputError(fmt::format("{} spans more than 2^48 elements", operand.name));
  }
  if (operand.access != Access::read && tensor.strides.size() != 0 && may_overlap(tensor.shape, strides)) {
    throw InputError(fmt::format("{} has shape [{}] and strides [{}]: its elements overlap", operand.name,
                                 fmt::join(tensor.shape, ", "), fmt::join(strides, ", ")));
  }
  if ((reinterpret_cast<uintptr_t>(tensor.data) & (operand.align - 1)) != 0) {
    throw InputError(fmt::format("{} is at {}: the spec promises an alignment of {} bytes (see \"align\")",
                                 operand.name, tensor.data, operand.align));
  }
}

void Binding::write(std::byte* to) const {
  for (const Operand& operand : spec_.operands) {
    const Tensor& tensor = *tensors_[operand.index];
    if (tensor.data == nullptr && !is_empty(tensor))
      throw InputError(fmt::format("{} is a null pointer", operand.name));
    to = static_cast<std::byte*>(mempcpy(to, &tensor.data, sizeof(void*)));
  }
  const size_t needed = workspace_.bytes(dims());
  const auto workspace = reinterpret_cast<uintptr_t>(options_.workspace);
  if (needed != 0 && (workspace == 0 || workspace % 16 != 0 || options_.workspace_bytes < needed)) {
    throw InputError(fmt::format("the workspace is {} bytes at {}: this kernel needs {} bytes, aligned to 16",
                                 options_.workspace_bytes, options_.workspace, needed));
  }
  for (const Temporary& temporary : workspace_.temporaries) {
    const void* pointer = data(temporary.tensor.index);
    to = static_cast<std::byte*>(mempcpy(to, static_cast<const void*>(&pointer), sizeof pointer));
  }
  to = static_cast<std::byte*>(mempcpy(to, &workspace, sizeof workspace));
  const i64 overlap = options_.overlap ? 1 : 0;
  to = static_cast<std::byte*>(mempcpy(to, &overlap, sizeof overlap));
  std::memcpy(to, dims_, dims().size_bytes());
}

}  // namespace jit
