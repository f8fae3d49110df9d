#include <jit/call.hpp>

#include <algorithm>

#include <fmt/format.h>

#include "runtime/launch/binding.hpp"

namespace jit {
namespace {

void* memory_for(const OperandInfo& operand, const Allocator& allocate) {
  if (!allocate) throw InputError(fmt::format("there is no allocator for {}", operand.name));
  void* data = allocate(operand);
  if (data == nullptr && operand.bytes != 0)
    throw Error(
        fmt::format("the allocator gave no memory for the {} bytes of {}", operand.bytes, operand.name));
  return data;
}

}  // namespace

Outputs call(const Kernel& kernel, std::span<const Argument> given, const Allocator& allocate, Stream stream,
             LaunchOptions options) {
  const DimValues dims = dims_from(kernel.spec(), given);
  Outputs outputs;
  for (const OperandInfo& operand : kernel.operands(dims)) {
    if (std::ranges::count(given, operand.name, &Argument::name) != 0) continue;
    outputs[operand.name] = {memory_for(operand, allocate), operand.dtype, operand.shape, operand.strides};
  }
  if (const size_t bytes = kernel.workspace_bytes_for(dims); bytes != 0 && options.workspace == nullptr) {
    options.workspace = memory_for(
        {"workspace", DType::u8, {static_cast<i64>(bytes)}, {1}, 16, Access::write, bytes}, allocate);
    options.workspace_bytes = bytes;
  }

  std::vector<Argument> arguments(given.begin(), given.end());
  for (const auto& [name, tensor] : outputs) arguments.push_back({name, tensor});
  kernel.launch(arguments, stream, options);
  return outputs;
}

}  // namespace jit
