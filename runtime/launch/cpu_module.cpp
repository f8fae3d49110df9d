#include <algorithm>

#include "compiler/backend/backends.hpp"
#include "runtime/launch/module.hpp"
#include "runtime/launch/parallel.hpp"

namespace jit {
namespace {

class CpuModule final : public Module {
 public:
  CpuModule(Plan plan, std::vector<void*> entries) : plan_(std::move(plan)), entries_(std::move(entries)) {}

  void launch(const Binding& binding, Stream /*stream*/, const LaunchOptions& options) const override {
    constexpr i64 kItemsPerThread = 16;  // Fewer do not pay for starting one.
    constexpr i64 kChunksPerThread = 8;
    const i64 cores = options.max_sms > 0 ? std::min(options.max_sms, usable_cores()) : usable_cores();

    for (size_t i = 0; i < entries_.size(); ++i) {
      const i64 work = work_of(plan_.launches[i], binding);
      if (work == 0) continue;
      alignas(8) std::byte arguments[Binding::kMaxBytes];
      binding.write(arguments);

      const auto entry = reinterpret_cast<void (*)(const void*, i64, i64)>(entries_[i]);
      const i64 threads = std::min(cores, ceil_div(work, kItemsPerThread));
      const i64 chunk = ceil_div(work, threads * kChunksPerThread);
      parallel_for(ceil_div(work, chunk), threads, [&](size_t index) {
        const i64 begin = static_cast<i64>(index) * chunk;
        entry(arguments, begin, std::min(work, begin + chunk));
      });
    }
  }

 private:
  Plan plan_;
  std::vector<void*> entries_;
};

}  // namespace

std::unique_ptr<Module> load_cpu_module(Plan plan, const Source& source, const std::string& object) {
  return std::make_unique<CpuModule>(std::move(plan), llvm_backend().load(object, source.symbols));
}

}  // namespace jit
