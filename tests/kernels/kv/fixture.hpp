#pragma once

#include <fstream>
#include <list>

#include "compiler/plan/planner.hpp"
#include "runtime/loading/loader.hpp"
#include "tests/kernels/kv/reference.hpp"
#include "tests/support/scratch.hpp"
#include "tests/support/targets.hpp"
#include "tools/kernjit/run/buffer.hpp"

namespace jit::test {

class KvFixture : public OnEachTarget {
 protected:
  static testing::AssertionResult writes_correctly(const KvCase& c, const LaunchOptions& options = {}) {
    const tools::HostTensors inputs = c.write_inputs();
    return is_kv_write_of(c, inputs, run(c.write_spec(), inputs, options));
  }

  // A kernel for each candidate plan, with its name.
  static std::vector<std::pair<std::string, Kernel>> every_plan(const std::string& json) {
    const Spec spec = Spec::parse(json);
    const Target target = resolve_target(GetParam());
    const std::vector<RowRange> variants = variants_of(spec, target);
    const Scratch scratch;
    std::vector<std::pair<std::string, Kernel>> kernels;
    for (const Candidate& candidate : ranked_candidates(spec, target, variants[0])) {
      Tuning tuning;
      for (const RowRange rows : variants) tuning.choose(spec, target, rows, candidate.name);
      std::ofstream(scratch / "tuning.json") << tuning.json();
      const Options tuned{.target = GetParam(), .tuning = scratch / "tuning.json"};
      EXPECT_EQ(Loader(tuned).variant(spec, variants[0]).plan.name, candidate.name);
      kernels.emplace_back(candidate.name, Runtime(tuned).get_kernel(spec));
    }
    return kernels;
  }

  // Memory that lasts as long as the test, for launches that place their operands themselves.
  const tools::Buffer& allocate(size_t bytes) { return buffers_.emplace_back(bytes, on_gpu()); }

  // Copies each tensor but those in `placed`, and makes arguments of all.
  std::vector<Argument> arguments_for(const Kernel& kernel, const tools::HostTensors& inputs,
                                      const std::map<std::string, Tensor>& placed) {
    std::vector<Argument> arguments;
    for (const Operand& operand : kernel.spec().parsed().operands) {
      if (placed.contains(operand.name)) {
        arguments.push_back({operand.name, placed.at(operand.name)});
        continue;
      }
      const HostTensor& input = inputs.at(operand.name);
      const tools::Buffer& buffer = allocate(input.bytes.size());
      buffer.write(0, input.bytes);
      arguments.push_back({operand.name, {buffer.data(), input.dtype, input.shape}});
    }
    return arguments;
  }

 private:
  std::list<tools::Buffer> buffers_;
};

}  // namespace jit::test
