#pragma once

#include <memory>
#include <string>
#include <vector>

#include "compiler/emit/emit.hpp"
#include "runtime/launch/binding.hpp"

namespace jit {

// One variant, loaded. Its code is never unloaded: a captured graph may outlive every handle to it.
class Module {
 public:
  virtual ~Module() = default;

  // Does on the current device whatever a first launch there would have to do.
  virtual void make_resident() const {}
  virtual void launch(const Binding& binding, Stream stream, const LaunchOptions& options) const = 0;
};

std::unique_ptr<Module> load_cuda_module(Plan plan, const Source& source, const std::string& cubin);
std::unique_ptr<Module> load_cpu_module(Plan plan, const Source& source, const std::string& object);

inline i64 work_of(const Launch& launch, const Binding& binding) {
  return std::max<i64>(launch.work.evaluate(binding.dims()), launch.runs_when_empty ? 1 : 0);
}

}  // namespace jit
