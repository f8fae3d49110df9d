#include <fmt/format.h>
#include <fmt/ranges.h>

#include "compiler/backend/backends.hpp"
#include "runtime/launch/driver.hpp"
#include "runtime/loading/loader.hpp"
#include "tests/random/planned.hpp"
#include "tests/support/compiles.hpp"
#include "tests/support/program.hpp"
#include "tests/support/targets.hpp"

namespace jit::test {
namespace {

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
    const PlacedSample placed(planned, least_align, on_gpu());
    const tools::Buffer workspace(kernel.workspace_bytes_for(planned.sample.dims), on_gpu());
    if (workspace.size() != 0) workspace.fill(0x7f);
    kernel.launch(placed.arguments, nullptr, {workspace.data(), workspace.size(), max_sms});

    HostTensors outputs;
    for (const OperandInfo& info : operands) {
      if (info.access != Access::read) outputs[info.name] = placed.tensors.at(info.name).collect();
    }
    planned.sample.check(placed.before, outputs);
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
                                     "quantize_tiles+swiglu", "moe_combine+none"};
  for (const char* word : {"swapped", "warpgroups", "teams", "cluster_m", "cluster_n", "split", "resident",
                           "panels", "deferred", "pieces", "swiglu", "mxfp4", "int4", "nvfp4"})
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
