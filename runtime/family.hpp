#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "runtime/loading/loader.hpp"

namespace jit {

// The variants of one spec. After a variant's first use, reaching it takes no lock.
class Kernel::Family {
 public:
  Family(Spec spec, std::shared_ptr<Loader> loader);

  const Spec& spec() const { return spec_; }
  Target target() const { return loader_->target(); }
  const Workspace& workspace() const { return workspace_; }
  const std::vector<RowRange>& ranges() const { return ranges_; }

  const Module& module(size_t variant);
  void launch(std::span<const Argument> arguments, Stream stream, const LaunchOptions& options);

 private:
  Spec spec_;
  std::shared_ptr<Loader> loader_;
  Extent rows_;
  Workspace workspace_;
  std::vector<RowRange> ranges_;
  std::vector<std::atomic<const Module*>> modules_;
};

}  // namespace jit
