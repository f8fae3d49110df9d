#pragma once

#include <map>
#include <string>

#include <jit/runtime.hpp>

#include "tools/kernjit/io/safetensors.hpp"

namespace jit::tools {

using HostTensors = std::map<std::string, HostTensor>;

// Places each operand as the spec says, launches, and returns those that the kernel writes. An output starts
// as zeros unless `inputs` holds it too.
HostTensors run_kernel(const Kernel& kernel, const HostTensors& inputs, LaunchOptions options = {});
// The same, but bad inputs are refused before anything is compiled or cached.
HostTensors run_spec(Runtime& runtime, const Spec& spec, const HostTensors& inputs);

}  // namespace jit::tools
