#include "tools/kernjit/run/run.hpp"

#include <algorithm>
#include <numeric>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "compiler/spec/parsed.hpp"
#include "runtime/launch/binding.hpp"
#include "tools/kernjit/run/placed.hpp"

namespace jit::tools {
namespace {

DimValues dims_from(const Spec& whole, const HostTensors& inputs) {
  const Spec::Parsed& spec = whole.parsed();
  DimValues dims;
  for (const Operand& operand : spec.operands) {
    const auto input = inputs.find(operand.name);
    if (input == inputs.end()) continue;
    const std::vector<i64>& shape = input->second.shape;
    if (shape.size() != operand.shape.size()) {
      throw InputError(fmt::format("{} has shape [{}]: the spec says [{}]", operand.name,
                                   fmt::join(shape, ", "), text(operand.shape, spec.dims)));
    }
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (const auto dim = operand.shape[axis].as_dim()) dims.try_emplace(spec.dims[*dim].name, shape[axis]);
    }
  }
  return with_named_strides(whole, dims);
}

std::vector<PlacedTensor> place(const Spec& spec, const HostTensors& inputs, bool on_gpu) {
  const std::vector<OperandInfo> operands = spec.operands(dims_from(spec, inputs));
  std::vector<PlacedTensor> placed;
  for (const OperandInfo& operand : operands) {
    if (const auto input = inputs.find(operand.name); input != inputs.end()) {
      const HostTensor& given = input->second;
      if (given.dtype != operand.dtype || given.shape != operand.shape) {
        throw InputError(fmt::format("{} is {} [{}]: the spec says {} [{}]", operand.name,
                                     name_of(given.dtype), fmt::join(given.shape, ", "),
                                     name_of(operand.dtype), fmt::join(operand.shape, ", ")));
      }
      placed.emplace_back(operand, given.bytes, on_gpu);
    } else if (operand.access == Access::write) {
      const i64 bytes = std::reduce(operand.shape.begin(), operand.shape.end(), i64{size_of(operand.dtype)},
                                    std::multiplies());
      placed.emplace_back(operand, std::string(bytes, '\0'), on_gpu);
    } else {
      throw InputError(fmt::format("the input {} is not given", operand.name));
    }
  }
  return placed;
}

HostTensors launch(const Kernel& kernel, const HostTensors& inputs, const std::vector<PlacedTensor>& placed,
                   LaunchOptions options) {
  const Buffer workspace(kernel.workspace_bytes_for(dims_from(kernel.spec(), inputs)),
                         kernel.target() != "cpu");
  if (workspace.size() != 0) workspace.fill(0x7f);  // Large floats, should a kernel rely on its contents.
  options.workspace = workspace.data();
  options.workspace_bytes = workspace.size();
  std::vector<Argument> arguments;
  arguments.reserve(placed.size());
  for (const PlacedTensor& tensor : placed) arguments.push_back(tensor.argument());
  kernel.launch(arguments, nullptr, options);

  HostTensors outputs;
  for (const Operand& operand : kernel.spec().parsed().operands) {
    if (operand.access != Access::read) outputs.emplace(operand.name, placed[operand.index].collect());
  }
  return outputs;
}

}  // namespace

HostTensors run_kernel(const Kernel& kernel, const HostTensors& inputs, LaunchOptions options) {
  return launch(kernel, inputs, place(kernel.spec(), inputs, kernel.target() != "cpu"), options);
}

HostTensors run_spec(Runtime& runtime, const Spec& spec, const HostTensors& inputs) {
  const std::vector<PlacedTensor> placed = place(spec, inputs, runtime.target() != "cpu");
  return launch(runtime.get_kernel(spec), inputs, placed, {});
}

}  // namespace jit::tools
