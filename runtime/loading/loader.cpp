#include "runtime/loading/loader.hpp"

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <set>

#include <fmt/format.h>

#include "compiler/backend/backends.hpp"
#include "compiler/plan/plan_name.hpp"
#include "compiler/plan/planner.hpp"
#include "compiler/spec/undisturbed.hpp"
#include "runtime/launch/driver.hpp"
#include "runtime/loading/bundles.hpp"
#include "runtime/loading/options.hpp"
#include "runtime/loading/say.hpp"

namespace jit {
namespace {

cache::Store open_store(const Options& options) {
  try {
    return cache::Store({.directory = options.cache_dir,
                         .layers = options.cache_layers,
                         .remote = options.cache_remote,
                         .max_bytes = options.cache_max_bytes,
                         .warn = say});
  } catch (const std::invalid_argument& error) {
    throw InputError(error.what());
  }
}

// A program may do without a disk cache on purpose, but not for want of a variable.
void warn_if_homeless(const Options& options) {
  static std::atomic<bool> warned = false;
  if (options.cache_dir.empty() && default_cache_dir().empty() && !warned.exchange(true)) {
    say("compiled kernels are not kept on disk, since neither KERNJIT_CACHE_DIR nor HOME is set");
  }
}

// The planner of another release, say, offered that plan.
void warn_of_lost_choice(const Spec& spec, const std::string& choice) {
  static std::atomic<bool> warned = false;
  if (warned.exchange(true)) return;
  say(
      fmt::format("the tuning names the plan \"{}\" for the spec {}, and this release has no such plan. It "
                  "ignores all such choices: run `kernjit tune` again",
                  choice, spec.hash()));
}

const Nvrtc& nvrtc_up_to(int major) {
  const Undisturbed scope(Undisturbed::exit);
  return Nvrtc::get(major);
}

// The NVRTC at hand decides which drivers a precompiled cache serves. Without one, any entry will do.
int cuda_at_hand(Target target) {
  if (target == Target::cpu) return kOldestCuda;
  try {
    return nvrtc_up_to(kNewestCuda).major();
  } catch (const Error&) {
    return kNewestCuda;
  }
}

// Cubins of each CUDA major version have a key of their own, since a driver loads only those up to its own.
std::string entry_key(const Variant& variant, int cuda_major) {
  return variant.source.target == Target::cpu ? variant.key : fmt::format("{}.cu{}", variant.key, cuda_major);
}

cache::Reach reach_of(Target target) {
  return target == Target::cpu ? cache::Reach::host : cache::Reach::fleet;
}

}  // namespace

Target resolve_target(std::string_view name) {
  Words names = kTargetNames;
  names.push_back("cuda");
  const auto index = find_word(name, names);
  if (!index) throw InputError(fmt::format("the target is \"{}\": {}", name, suggest(name, names)));
  return *index == kTargetNames.size() ? cuda::target_of(cuda::current_device())
                                       : static_cast<Target>(*index);
}

Loader::Loader(const Options& options)
    : options_(options),
      target_(resolve_target(options.target)),
      tuning_(tuning_for(options)),
      store_(open_store(options)) {}

Counters Loader::counters() const {
  const Undisturbed scope(Undisturbed::fork);
  const std::scoped_lock lock(mutex_);
  return counters_;
}

std::vector<RowRange> Loader::ranges(const Spec& spec) const { return variants_of(spec, target_, tuning_); }

std::vector<RowRange> Loader::distinct_ranges(const Spec& spec) const {
  std::vector<RowRange> distinct = ranges(spec);
  std::set<std::string> seen;
  std::erase_if(distinct, [&](RowRange rows) {
    const TableEntry* entry = table_entry(spec, target_, rows);
    return entry != nullptr && tuning_.choice(spec, target_, rows).empty() &&
           !seen.insert(entry->plan).second;
  });
  return distinct;
}

Variant Loader::variant(const Spec& spec, RowRange rows) const {
  const Undisturbed scope(Undisturbed::exit);
  Plan plan = plan_for(spec, target_, rows, tuning_);
  if (const std::string choice = tuning_.choice(spec, target_, rows);
      !choice.empty() && choice != chosen_settings(plan.name))
    warn_of_lost_choice(spec, choice);
  return variant(spec, std::move(plan));
}

Variant Loader::variant(const Spec& spec, Plan plan) const {
  const Undisturbed scope(Undisturbed::exit);
  Source source = emit(spec, plan, target_);
  std::string key = cache_key(spec, source, target_ == Target::cpu ? llvm_backend().host() : "");
  return {spec, std::move(plan), std::move(source), std::move(key)};
}

std::optional<cache::Entry> Loader::find(const Variant& variant, int newest_cuda) {
  for (int major = newest_cuda; major >= kOldestCuda; --major) {
    if (auto entry = store_.find(entry_key(variant, major), reach_of(target_))) return entry;
  }
  return std::nullopt;
}

std::string Loader::binary(const Variant& variant, int newest_cuda, bool& compiled) {
  const bool cpu = target_ == Target::cpu;
  const auto count = [&](const std::string& event, auto update) {
    if (options_.log)
      say(fmt::format("{} {} ({}): {}", variant.spec.parsed().op_name, variant.key, variant.plan.name,
                      event));
    const std::scoped_lock lock(mutex_);
    update(counters_);
  };

  if (auto entry = find(variant, newest_cuda)) {
    count("hit", [](Counters& counters) { ++counters.hits; });
    return std::move(entry->payload);
  }
  count("miss", [](Counters& counters) { ++counters.misses; });
  if (options_.no_compile) {
    throw Error(
        fmt::format("KERNJIT_NO_COMPILE is set, and no cache holds the plan \"{}\" for {} of this spec:\n{}",
                    variant.plan.name, name_of(target_), variant.spec.canonical()));
  }

  const Nvrtc* nvrtc = cpu ? nullptr : &nvrtc_up_to(newest_cuda);
  const auto compile = [&] {
    const Undisturbed scope(Undisturbed::exit);
    // For an exit from another thread than the main one. Handlers run newest first, and so this one runs
    // before the destructors of the globals that earlier compiles made.
    std::atexit(prepare_for_exit);
    const auto start = std::chrono::steady_clock::now();
    const Source& source = variant.source;
    cache::Entry entry{{{"op", variant.spec.parsed().op_name},
                        {"spec", variant.spec.canonical()},
                        {"hash", variant.spec.hash()},
                        {"target", std::string(name_of(target_))},
                        {"plan", variant.plan.name},
                        {"compiler", cpu ? llvm_backend().version() : nvrtc->version()}},
                       cpu ? llvm_backend().compile(source.text, source.headers, source.flags)
                           : nvrtc->compile(source).code};
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    count(fmt::format("compiled in {:.0f} ms", seconds.count() * 1e3), [&](Counters& counters) {
      ++counters.compiles;
      counters.compile_seconds += seconds.count();
    });
    compiled = true;
    warn_if_homeless(options_);
    return entry;
  };
  return store_.find_or_make(entry_key(variant, cpu ? 0 : nvrtc->major()), reach_of(target_), compile)
      .payload;
}

void Loader::precompile(const Variant& variant, bool& compiled) {
  const Undisturbed scope(Undisturbed::fork);
  binary(variant, cuda_at_hand(target_), compiled);
}

void Loader::require_cached(const Variant& variant) {
  const Undisturbed scope(Undisturbed::fork);
  if (find(variant, cuda_at_hand(target_))) return;
  const std::string cause =
      options_.cache_dir.empty()
          ? "no cache folder is set"
          : fmt::format("{} cannot be written, or its size cap is too small", options_.cache_dir.string());
  throw Error(fmt::format("the cache has not kept the plan \"{}\": {}", variant.plan.name, cause));
}

const Module& Loader::load(const Variant& variant, bool& compiled) {
  const Undisturbed scope(Undisturbed::fork);
  Slot& slot = [&]() -> Slot& {
    const std::scoped_lock lock(mutex_);
    return modules_[variant.key];
  }();
  const std::scoped_lock lock(slot.mutex);
  if (slot.module) return *slot.module;
  const bool cpu = target_ == Target::cpu;
  const int newest = cpu ? kOldestCuda : std::min(cuda::driver_version() / 1000, kNewestCuda);
  if (newest < kOldestCuda)
    throw Error(fmt::format("the NVIDIA driver is too old: CUDA {} is needed", kOldestCuda));
  const std::string code = binary(variant, newest, compiled);
  const Undisturbed loading(Undisturbed::exit);
  slot.module = (cpu ? load_cpu_module : load_cuda_module)(variant.plan, variant.source, code);
  return *slot.module;
}

}  // namespace jit
