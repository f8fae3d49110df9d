#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include <jit/options.hpp>
#include <jit/reports.hpp>

#include "cache/store.hpp"
#include "compiler/plan/tuning.hpp"
#include "runtime/launch/module.hpp"

namespace jit {

// Takes "cuda" as the current device's target.
Target resolve_target(std::string_view name);

// One variant of a spec, planned and generated: all that is known of it without a cache or a compiler.
struct Variant {
  Spec spec;
  Plan plan;
  Source source;
  std::string key;
};

// From variants to binaries, through the cache, and on to loaded modules. Thread-safe.
class Loader {
 public:
  explicit Loader(const Options& options);

  Target target() const { return target_; }
  Counters counters() const;

  std::vector<RowRange> ranges(const Spec& spec) const;
  // Less those that are sure to have the binary of an earlier one.
  std::vector<RowRange> distinct_ranges(const Spec& spec) const;
  Variant variant(const Spec& spec, RowRange rows) const;
  Variant variant(const Spec& spec, Plan plan) const;

  // These two set `compiled` if the binary had to be compiled.
  void precompile(const Variant& variant, bool& compiled);
  // Variants with one key share one module, which lives as long as the loader.
  const Module& load(const Variant& variant, bool& compiled);
  // Throws unless another process would find the binary.
  void require_cached(const Variant& variant);

 private:
  struct Slot {
    std::mutex mutex;
    std::unique_ptr<Module> module;
  };

  std::optional<cache::Entry> find(const Variant& variant, int newest_cuda);
  std::string binary(const Variant& variant, int newest_cuda, bool& compiled);

  Options options_;
  Target target_;
  Tuning tuning_;
  cache::Store store_;

  mutable std::mutex mutex_;
  Counters counters_;
  std::map<std::string, Slot> modules_;
};

}  // namespace jit
