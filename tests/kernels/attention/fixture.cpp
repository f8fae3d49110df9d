#include "tests/kernels/attention/fixture.hpp"

#include <fstream>

#include <fmt/format.h>

#include "compiler/plan/planner.hpp"
#include "runtime/loading/loader.hpp"
#include "tests/support/scratch.hpp"

namespace jit::test {

AttentionFixture::Sequences AttentionFixture::decode() {
  if (!on_gpu()) return {{1, 200}, {1, 1}, {1, 64}, {1, 17}};
  return {{1, 700}, {1, 1}, {1, 64}, {1, 5003}, {1, 17}, {1, 63}, {1, 65}, {1, 256}, {1, 1537}};
}

AttentionFixture::Sequences AttentionFixture::speculation() {
  if (!on_gpu()) return {{4, 130}, {2, 2}, {1, 16}};
  return {{4, 130}, {2, 2}, {1, 16}, {3, 3201}, {5, 768}, {0, 90}, {4, 1026}};
}

AttentionFixture::Sequences AttentionFixture::mixed() {
  if (!on_gpu()) return {{1, 270}, {19, 19}, {0, 5}, {3, 65}, {6, 100}};
  return {{1, 2700},   {515, 515}, {0, 5},    {3, 65},  {1, 1},
          {130, 1100}, {17, 448},  {4, 1281}, {64, 64}, {1, 129}};
}

std::map<std::string, Kernel> AttentionFixture::every_plan(const std::string& json, std::int64_t rows) {
  static std::map<std::string, Runtime> runtimes;  // By target and tuning, so that nothing compiles twice.
  const Spec spec = Spec::parse(json);
  const Target target = resolve_target(GetParam());
  const std::vector<RowRange> ranges = all_ranges(spec, target);
  const RowRange range = *std::ranges::lower_bound(ranges, rows, {}, &RowRange::max);
  const Scratch scratch;
  std::map<std::string, Kernel> kernels;
  for (const Candidate& candidate : ranked_candidates(spec, target, range)) {
    Tuning tuning;
    tuning.choose(spec, target, range, candidate.name);
    EXPECT_EQ(plan_for(spec, target, range, tuning).name, candidate.name);
    std::ofstream(scratch / "tuning.json") << tuning.json();
    const Options tuned{.target = GetParam(), .tuning = scratch / "tuning.json"};
    Runtime& runtime = runtimes.try_emplace(GetParam() + tuning.json(), tuned).first->second;
    kernels.emplace(candidate.name, runtime.get_kernel(spec));
  }
  return kernels;
}

void AttentionFixture::check(const AttentionCase& c, const HostTensors& inputs) {
  const AttentionReference reference(c, inputs);
  const std::int64_t rows = inputs.at("q").shape[0];
  for (const auto& [name, kernel] : every_plan(c.spec(), rows)) {
    EXPECT_TRUE(reference.matches(tools::run_kernel(kernel, inputs)))
        << fmt::format("plan \"{}\", {} rows, {}", name, rows, c.spec());
  }
}

void AttentionFixture::check_batches(AttentionCase c) {
  c.sequences = mixed();
  check(c);
  if (!on_gpu()) return;
  c.sequences = speculation();
  check(c);
  c.sequences = decode();
  c.has_starts = false;
  check(c);
}

}  // namespace jit::test
