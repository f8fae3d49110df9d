#pragma once

#include <cstddef>
#include <initializer_list>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include <jit/options.hpp>
#include <jit/spec.hpp>
#include <jit/tensor.hpp>

namespace jit {

// A cheap, thread-safe handle. It stays valid after the Runtime that made it is gone.
class Kernel {
 public:
  class Family;

  explicit Kernel(std::shared_ptr<Family> family) : family_(std::move(family)) {}

  const Spec& spec() const;
  std::string_view target() const;
  std::vector<OperandInfo> operands(const DimValues& dims = {}) const { return spec().operands(dims); }
  // Enough for every launch; usually 0. Throws an InputError if it grows with a name that has no "max".
  std::size_t workspace_bytes() const;
  std::size_t workspace_bytes_for(const DimValues& dims) const;

  // Checks the tensors against the spec, binds its named dimensions from them, and enqueues the kernel.
  // Once the variant for these rows is resident (see warmup), it neither allocates nor synchronizes.
  // On the cpu target it returns when the work is done.
  void launch(std::span<const Argument> arguments, Stream stream = nullptr,
              const LaunchOptions& options = {}) const;
  void operator()(std::initializer_list<Argument> arguments, Stream stream = nullptr,
                  const LaunchOptions& options = {}) const {
    launch({arguments.begin(), arguments.size()}, stream, options);
  }

 private:
  friend class Runtime;
  std::shared_ptr<Family> family_;
};

}  // namespace jit
