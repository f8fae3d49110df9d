#pragma once

#include <functional>
#include <initializer_list>
#include <map>
#include <span>
#include <string>

#include <jit/kernel.hpp>

namespace jit {

// Returns `bytes` of the target's memory, aligned to `align`. It stays the caller's, and must last until the
// launch has finished. A workspace is asked for as a vector of u8 named "workspace".
using Allocator = std::function<void*(const OperandInfo&)>;

using Outputs = std::map<std::string, Tensor>;

// Binds the named dimensions from `given`, allocates the outputs that it lacks and any workspace that
// `options` lacks, and launches. Returns the new outputs. Their memory is not cleared first.
Outputs call(const Kernel& kernel, std::span<const Argument> given, const Allocator& allocate,
             Stream stream = nullptr, LaunchOptions options = {});

inline Outputs call(const Kernel& kernel, std::initializer_list<Argument> given, const Allocator& allocate,
                    Stream stream = nullptr, const LaunchOptions& options = {}) {
  return call(kernel, std::span(given.begin(), given.size()), allocate, stream, options);
}

}  // namespace jit
