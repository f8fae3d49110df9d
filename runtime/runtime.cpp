#include <jit/runtime.hpp>

#include <optional>
#include <shared_mutex>
#include <unordered_map>

#include "compiler/spec/undisturbed.hpp"
#include "runtime/family.hpp"
#include "runtime/launch/driver.hpp"
#include "runtime/loading/batch.hpp"
#include "runtime/loading/record.hpp"

namespace jit {

struct Runtime::State {
  struct SameSpec {
    size_t operator()(const Spec& spec) const { return spec.parsed().canonical_hash; }
    bool operator()(const Spec& a, const Spec& b) const { return a.canonical() == b.canonical(); }
  };

  std::shared_ptr<Loader> loader;
  std::optional<Recorder> recorder;
  std::shared_mutex mutex;
  std::unordered_map<Spec, Kernel, SameSpec, SameSpec> kernels;
};

Runtime::Runtime(const Options& options) : state_(std::make_shared<State>()) {
  {
    const Undisturbed scope(Undisturbed::exit);
    state_->loader = std::make_shared<Loader>(options);
  }
  if (!options.record.empty()) state_->recorder.emplace(options.record);
}

std::string_view Runtime::target() const { return name_of(state_->loader->target()); }
Counters Runtime::counters() const { return state_->loader->counters(); }

Kernel Runtime::kernel_for(const Spec& spec) {
  const Undisturbed scope(Undisturbed::fork);
  {
    const std::shared_lock lock(state_->mutex);
    if (const auto found = state_->kernels.find(spec); found != state_->kernels.end()) return found->second;
  }
  // Ahead of any compile, so that a miss under no_compile is recorded too.
  if (state_->recorder) state_->recorder->add(spec);
  const Kernel kernel(std::make_shared<Kernel::Family>(spec, state_->loader));
  const std::scoped_lock lock(state_->mutex);
  return state_->kernels.try_emplace(spec, kernel).first->second;
}

Kernel Runtime::get_kernel(const Spec& spec) {
  Kernel kernel = kernel_for(spec);
  if (kernel.family_->ranges().size() == 1) kernel.family_->module(0);
  return kernel;
}

BatchReport Runtime::precompile(const Manifest& manifest, const BatchOptions& options) {
  Loader& loader = *state_->loader;
  const auto make = [&](const Variant& variant) {
    bool compiled = false;
    loader.precompile(variant, compiled);
    return compiled;
  };
  // At the end, since the size cap lets a later entry evict an earlier one.
  return for_each_variant(loader, manifest, options, make,
                          [&](const Variant& variant) { loader.require_cached(variant); });
}

BatchReport Runtime::warmup(const Manifest& manifest, const BatchOptions& options) {
  Loader& loader = *state_->loader;
  CUcontext context = loader.target() == Target::cpu ? nullptr : cuda::current_context();
  return for_each_variant(loader, manifest, options, [&](const Variant& variant) {
    if (context != nullptr) KJ_CUDA(cuCtxSetCurrent, context);
    bool compiled = false;
    loader.load(variant, compiled).make_resident();
    return compiled;
  });
}

Runtime& default_runtime() {
  const Undisturbed scope(Undisturbed::fork);
  static auto* const runtime = new Runtime;  // Never destroyed: other threads may use it during an exit.
  return *runtime;
}

}  // namespace jit
