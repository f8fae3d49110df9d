#include <algorithm>
#include <cctype>
#include <sstream>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "compiler/backend/backends.hpp"
#include "compiler/plan/plan_name.hpp"
#include "compiler/plan/planner.hpp"
#include "runtime/launch/driver.hpp"
#include "runtime/loading/loader.hpp"
#include "tests/random/sample.hpp"
#include "tests/support/compiles.hpp"
#include "tests/support/program.hpp"
#include "tests/support/targets.hpp"
#include "tools/kernjit/run/placed.hpp"

namespace jit::test {
namespace {

// Such as "swapped" and "split", from the name of a GEMM's plan.
std::vector<std::string> features_of(const std::string& plan) {
  std::vector<std::string> features;
  std::istringstream words(plan);
  std::string word;
  for (const bool gemm = words >> word && word.ends_with("mma"); gemm && words >> word;) {
    if (std::isalpha(word[0]) != 0) features.push_back(word.substr(0, word.find('=')));
  }
  return features;
}

// By way of a feature, or one that few candidates have would hardly ever run.
std::string draw_plan(const std::vector<Candidate>& ranked) {
  if (!draw::chance(80)) return ranked.at(0).name;
  std::map<std::string, std::vector<std::string>> plans_with;
  for (const Candidate& candidate : ranked) {
    plans_with[""].push_back(candidate.name);
    for (const std::string& feature : features_of(candidate.name))
      plans_with[feature].push_back(candidate.name);
  }
  if (plans_with.contains("deferred") && draw::chance(70)) return draw::one_of(plans_with["deferred"]);
  return draw::one_of(std::next(plans_with.begin(), draw::between(0, std::ssize(plans_with) - 1))->second);
}

// Of GPUs, only Hopper takes 4-bit weights.
Sample draw_for(Target target) {
  Sample sample = draw_sample();
  while (target != Target::cpu && target != Target::sm_90a &&
         sample.spec.find("_packing") != std::string::npos)
    sample = draw_sample();
  return sample;
}

// A sample with one of the candidates for its rows.
struct Planned {
  Sample sample;
  Spec spec;
  Tuning tuning;
  Plan plan;

  explicit Planned(Target target) : sample(draw_for(target)), spec(parsed(sample)) {
    std::vector<i64> values;
    for (const Dim& dim : spec.parsed().dims) values.push_back(sample.dims.at(dim.name));
    const i64 rows = spec.parsed().op->rows().evaluate(values);
    const std::vector<RowRange> variants = variants_of(spec, target);
    const RowRange range = variants.at(std::ranges::count_if(variants, [&](auto v) { return v.max < rows; }));
    tuning.choose(spec, target, range, draw_plan(ranked_candidates(spec, target, range)));
    plan = plan_for(spec, target, range, tuning);
    EXPECT_EQ(chosen_settings(plan.name), tuning.choice(spec, target, range));
    draw::note("plan: " + plan.name);
  }

  static Spec parsed(const Sample& sample) {
    draw::note(fmt::format("spec: {} at {}", sample.spec, sample.dims));
    return Spec::parse(sample.spec);
  }

  // Each kernel that the plan launches, and the last one with each of its features.
  std::set<std::string> families() const {
    std::set<std::string> found;
    std::string kernel;
    for (const Launch& launch : plan.launches)
      found.insert(kernel = std::filesystem::path(launch.file).stem());
    for (const std::string& feature : features_of(plan.name)) found.insert(kernel + '+' + feature);
    for (const char* word : {"swiglu", "mxfp4", "int4"}) {
      if (sample.spec.find(word) != std::string::npos) found.insert(kernel + '+' + word);
    }
    return found;
  }
};

// Along a stride of 0 the elements are one and the same.
void broadcast(HostTensor& tensor, const Extents& strides) {
  const i64 count = count_of(tensor.shape);
  const int size = size_of(tensor.dtype);
  i64 inner = 1;
  for (size_t axis = strides.size(); axis-- > 0; inner *= tensor.shape[axis]) {
    for (i64 i = 0; strides[axis] == 0 && i < count; ++i) {
      const i64 first = i - i / inner % tensor.shape[axis] * inner;
      if (first != i) std::copy_n(&tensor.bytes[first * size], size, &tensor.bytes[i * size]);
    }
  }
}

class RandomSpecs : public OnEachTarget {
 protected:
  static Kernel kernel_for(const Planned& planned) {
    const Scratch folder;
    write_file(folder / "tuning.json", planned.tuning.json());
    return Runtime({.target = GetParam(), .tuning = folder / "tuning.json"}).get_kernel(planned.spec);
  }

  static void launch_and_check(const Planned& planned) {
    // Some kernels look at the pointers that they get, and take a faster path if those allow it.
    const int least_align = draw::one_of({1, 16});
    const int max_sms = draw::one_of({0, 0, 1, 3, 7});
    draw::note(fmt::format("launch: max_sms {}, operands aligned to at least {}", max_sms, least_align));

    const Kernel kernel = kernel_for(planned);
    const std::vector<OperandInfo> operands = kernel.operands(planned.sample.dims);
    HostTensors before = planned.sample.inputs();
    std::map<std::string, tools::PlacedTensor> placed;
    std::vector<Argument> arguments;
    for (OperandInfo info : operands) {
      const auto given = before.find(info.name);
      HostTensor blank = poisoned(info.dtype, info.shape);
      HostTensor& tensor =
          given == before.end() && info.access == Access::write ? blank : before.at(info.name);
      ASSERT_EQ(tensor.shape, info.shape) << info.name;
      ASSERT_EQ(tensor.dtype, info.dtype) << info.name;
      broadcast(tensor, info.strides);
      info.align = std::max(info.align, least_align);
      arguments.push_back(
          placed.try_emplace(info.name, info, tensor.bytes, on_gpu()).first->second.argument());
    }
    const tools::Buffer workspace(kernel.workspace_bytes_for(planned.sample.dims), on_gpu());
    if (workspace.size() != 0) workspace.fill(0x7f);
    kernel.launch(arguments, nullptr, {workspace.data(), workspace.size(), max_sms});

    HostTensors outputs;
    for (const OperandInfo& info : operands) {
      if (info.access != Access::read) outputs[info.name] = placed.at(info.name).collect();
    }
    planned.sample.check(before, outputs);
  }
};

TEST_P(RandomSpecs, MatchTheReferences) {
  const Target target = resolve_target(GetParam());
  draw::for_each_seed(100, on_gpu() ? 0 : 200, [&] {
    const Planned planned(target);
    draw::note(fmt::format("families: {}", fmt::join(planned.families(), " ")));
    try {
      launch_and_check(planned);
    } catch (const Error&) {
      // After a fault on the device, every call in the process fails.
      if (on_gpu() && KJ_DRIVER(cuCtxSynchronize)() != CUDA_SUCCESS) draw::stop();
      throw;
    }
    draw::note("ended");
  });
}

KJ_TEST_ON_EACH_TARGET(RandomSpecs);

class RandomSources : public testing::TestWithParam<Target> {};

TEST_P(RandomSources, CompileWithoutWarnings) {
  const int most_shared = (GetParam() == Target::sm_90a || GetParam() == Target::sm_100 ? 227 : 99) << 10;
  draw::for_each_seed(12, 0, [&] {
    const Planned planned(GetParam());
    const std::string log = Nvrtc::get().compile(emit(planned.spec, planned.plan, GetParam())).log;
    EXPECT_EQ(log.find("warning"), std::string::npos) << log;
    for (const Launch& launch : planned.plan.launches) EXPECT_LE(launch.shared_bytes, most_shared);
  });
}

INSTANTIATE_TEST_SUITE_P(For, RandomSources, testing::ValuesIn(kGpuTargets),
                         [](const auto& info) { return std::string(name_of(info.param)); });

TEST(RandomPlans, CoverEveryFamily) {
  std::map<std::string, int> counts;
  draw::for_each_seed(2000, 0, [&] {
    for (const std::string& family : Planned(Target::sm_90a).families()) ++counts[family];
  });
  std::vector<std::string> wanted = {"gemm_mma+swapped", "gemm_mma+swiglu", "quantize_blocks+swiglu",
                                     "quantize_tiles+swiglu"};
  for (const char* word : {"swapped", "warpgroups", "teams", "cluster_m", "cluster_n", "split", "resident",
                           "panels", "deferred", "pieces", "swiglu", "mxfp4", "int4"})
    wanted.push_back(std::string("gemm_wgmma+") + word);
  // A kernel's file defines a function of its own name.
  for (const SourceFile& file : template_files()) {
    const std::string stem = std::filesystem::path(file.path).stem();
    if (file.path.find("/cuda/") != std::string_view::npos &&
        file.text.find("void " + stem + "(const K& k)") != std::string::npos)
      wanted.push_back(stem);
  }
  EXPECT_GE(wanted.size(), 25);
  for (const std::string& family : wanted)
    EXPECT_GE(counts[family], 10) << family << fmt::format(" in {}", counts);
}

}  // namespace
}  // namespace jit::test
