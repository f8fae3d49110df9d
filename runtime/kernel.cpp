#include <jit/kernel.hpp>

#include "runtime/family.hpp"

namespace jit {

Kernel::Family::Family(Spec spec, std::shared_ptr<Loader> loader)
    : spec_(std::move(spec)),
      loader_(std::move(loader)),
      rows_(spec_.parsed().op->rows()),
      ranges_(loader_->ranges(spec_)),
      modules_(ranges_.size()) {}

const Module& Kernel::Family::module(size_t variant) {
  const Module* module = modules_.at(variant).load(std::memory_order_acquire);
  if (module == nullptr) {
    bool compiled = false;
    module = &loader_->load(loader_->variant(spec_, ranges_[variant]), compiled);
    modules_[variant].store(module, std::memory_order_release);
  }
  return *module;
}

void Kernel::Family::launch(std::span<const Argument> arguments, Stream stream,
                            const LaunchOptions& options) {
  const Binding binding(spec_.parsed(), arguments, options);
  const i64 rows = rows_.evaluate(binding.dims());
  module(std::ranges::lower_bound(ranges_, rows, {}, &RowRange::max) - ranges_.begin())
      .launch(binding, stream, options);
}

const Spec& Kernel::spec() const { return family_->spec(); }
std::string_view Kernel::target() const { return name_of(family_->target()); }
size_t Kernel::workspace_bytes() const { return spec().parsed().op->workspace_bytes(); }

void Kernel::launch(std::span<const Argument> arguments, Stream stream, const LaunchOptions& options) const {
  family_->launch(arguments, stream, options);
}

}  // namespace jit
