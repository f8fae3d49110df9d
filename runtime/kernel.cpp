#include <jit/kernel.hpp>

#include "runtime/family.hpp"

namespace jit {

Kernel::Family::Family(Spec spec, std::shared_ptr<Loader> loader)
    : spec_(std::move(spec)),
      loader_(std::move(loader)),
      rows_(spec_.parsed().op->rows()),
      workspace_(spec_.parsed().op->workspace(target())),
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
  const Binding binding(spec_.parsed(), workspace_, arguments, options);
  const i64 rows = rows_.evaluate(binding.dims());
  module(std::ranges::lower_bound(ranges_, rows, {}, &RowRange::max) - ranges_.begin())
      .launch(binding, stream, options);
}

const Spec& Kernel::spec() const { return family_->spec(); }
std::string_view Kernel::target() const { return name_of(family_->target()); }

size_t Kernel::workspace_bytes() const {
  if (const auto most = family_->workspace().most_bytes(spec().parsed().dims)) return *most;
  throw InputError(
      R"(this kernel's workspace grows with its named dimensions: give them a "max", or ask workspace_bytes_for)");
}

size_t Kernel::workspace_bytes_for(const DimValues& dims) const {
  return family_->workspace().bytes(dim_values(spec().parsed().dims, dims));
}

void Kernel::launch(std::span<const Argument> arguments, Stream stream, const LaunchOptions& options) const {
  family_->launch(arguments, stream, options);
}

}  // namespace jit
