#pragma once

#include <string>

#include <gtest/gtest.h>
#include <jit/jit.hpp>

#include "tools/kernjit/run/run.hpp"

namespace jit::test {

// Why this host cannot run "cpu" or "cuda"; empty if it can.
std::string why_unavailable(const std::string& target);

// For tests that run kernels. They run on each target, and skip where the host lacks it.
class OnEachTarget : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;

  static bool on_gpu() { return GetParam() != "cpu"; }
  // Shared by the tests of one process, and without a disk cache.
  static Runtime& runtime();
  static tools::HostTensors run(const std::string& spec, const tools::HostTensors& inputs,
                                const LaunchOptions& options = {});
};

#define KJ_TEST_ON_EACH_TARGET(suite)                                 \
  INSTANTIATE_TEST_SUITE_P(On, suite, testing::Values("cpu", "cuda"), \
                           [](const auto& info) { return info.param; })

}  // namespace jit::test
