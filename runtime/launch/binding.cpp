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

// Gives each operand its tensor, of the right dtype and rank.
void match(const Spec::Parsed& spec, std::span<const Argument> arguments, bool needs_outputs,
           const Tensor** tensors) {
  for (const Argument& argument : arguments) {
    const auto operand = std::ranges::find(spec.operands, argument.name, &Operand::name);
    if (operand == spec.operands.end()) {
      Words names;
      for (const Operand& known : spec.operands) names.push_back(known.name);
      throw InputError(
          fmt::format("the kernel has no operand \"{}\"; {}", argument.name, suggest(argument.name, names)));
    }
    if (tensors[operand->index] != nullptr)
      throw InputError(fmt::format("{} is passed twice", operand->name));
    tensors[operand->index] = &argument.tensor;
  }
  for (const Operand& operand : spec.operands) {
    const Tensor* tensor = tensors[operand.index];
    if (tensor == nullptr && operand.access == Access::write && !needs_outputs) continue;
    if (tensor == nullptr) throw InputError(fmt::format("the operand {} is not passed", operand.name));
    if (tensor->dtype != operand.dtype) {
      throw InputError(fmt::format("{} is {}: the spec says {}", operand.name, name_of(tensor->dtype),
                                   name_of(operand.dtype)));
    }
    if (tensor->shape.size() != operand.shape.size()) {
      throw InputError(fmt::format("{} has shape [{}]: the spec says [{}]", operand.name,
                                   fmt::join(tensor->shape, ", "), text(operand.shape, spec.dims)));
    }
    if (tensor->strides.size() != 0 && tensor->strides.size() != tensor->shape.size()) {
      throw InputError(fmt::format("{} has {} strides for {} dimensions", operand.name,
                                   tensor->strides.size(), operand.rank()));
    }
  }
}

// Gives values to the names that these tensors determine, and returns which those are.
std::bitset<kMaxDims> bind_dims(const Spec::Parsed& spec, const Tensor* const* tensors, i64* dims) {
  std::bitset<kMaxDims> bound;
  const auto bind = [&](const Extent& extent, i64 value) {
    const auto dim = extent.as_dim();
    if (!dim || bound[*dim]) return;
    check_dim(spec.dims[*dim], value);
    dims[*dim] = value;
    bound.set(*dim);
  };
  for (const Operand& operand : spec.operands) {
    const Tensor* tensor = tensors[operand.index];
    for (int axis = 0; tensor != nullptr && axis < operand.rank(); ++axis)
      bind(operand.shape[axis], tensor->shape[axis]);
  }
  if (bound.count() == spec.dims.size()) return bound;

  for (const Operand& operand : spec.operands) {
    const Tensor* tensor = tensors[operand.index];
    for (int axis = 0; tensor != nullptr && axis < operand.rank(); ++axis) {
      if (stride_matters(*tensor, axis)) bind(operand.strides[axis], stride_of(*tensor, axis));
    }
  }
  return bound;
}

}  // namespace

DimValues with_named_strides(const Spec& spec, DimValues dims) {
  const std::vector<Dim>& known = spec.parsed().dims;
  std::vector<i64> values;
  values.reserve(known.size());
  for (const Dim& dim : known) values.push_back(dims.contains(dim.name) ? dims[dim.name] : 0);

  // One name may serve several operands, and the inner stride of one may be the outer of another.
  for (size_t pass = 0; pass < 2; ++pass) {
    for (const Operand& operand : spec.parsed().operands) {
      for (int axis = operand.rank() - 1; axis >= 0; --axis) {
        const auto dim = operand.strides[axis].as_dim();
        if (!dim || dims.contains(known[*dim].name)) continue;
        std::vector<i64> strides = evaluate(operand.strides, values);
        for (int outer = 0; outer <= axis; ++outer) {
          if (operand.strides[outer].as_dim()) strides[outer] = 0;
        }
        const i64 span = span_of(evaluate(operand.shape, values), strides);
        values[*dim] = round_up(std::max({values[*dim], span, known[*dim].min}), known[*dim].multiple_of);
      }
    }
  }
  for (size_t dim = 0; dim < known.size(); ++dim) dims.try_emplace(known[dim].name, values[dim]);
  return dims;
}

DimValues dims_from(const Spec& whole, std::span<const Argument> arguments) {
  const Spec::Parsed& spec = whole.parsed();
  const Tensor* tensors[kMaxOperands] = {};
  i64 values[kMaxDims] = {};
  match(spec, arguments, false, tensors);
  const auto bound = bind_dims(spec, tensors, values);
  for (const Operand& operand : spec.operands) {
    for (const Extent& extent : operand.shape) {
      if (const auto dim = extent.as_dim(); dim && !bound[*dim]) {
        throw InputError(fmt::format("no tensor gives a value to the dimension {}: pass {} too",
                                     spec.dims[*dim].name, operand.name));
      }
    }
  }
  DimValues dims;
  for (size_t dim = 0; dim < spec.dims.size(); ++dim) {
    if (bound[dim]) dims[spec.dims[dim].name] = values[dim];
  }
  return bound.count() == spec.dims.size() ? dims : with_named_strides(whole, dims);
}

Binding::Binding(const Spec::Parsed& spec, const Workspace& workspace, std::span<const Argument> arguments,
                 const LaunchOptions& options)
    : spec_(spec), workspace_(workspace), options_(options) {
  if (options.max_sms < 0)
    throw InputError(fmt::format("max_sms is {}: expected 0 or more", options.max_sms));
  match(spec, arguments, true, tensors_);
  const auto bound = bind_dims(spec, tensors_, dims_);
  for (size_t dim = 0; dim < spec.dims.size(); ++dim) {
    if (!bound[dim]) dims_[dim] = spec.dims[dim].multiple_of;
  }
  for (const Operand& operand : spec.operands) check(operand, *tensors_[operand.index]);
  check_disjoint(spec, tensors_, workspace.bytes(dims()), options);
}

const void* Binding::data(size_t index) const {
  const size_t operands = spec_.operands.size();
  if (index < operands) return tensors_[index]->data;
  return static_cast<const std::byte*>(options_.workspace) + workspace_.offset(index - operands, dims());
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
