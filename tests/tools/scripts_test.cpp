#include <gtest/gtest.h>

#include "tests/support/program.hpp"

namespace jit::test {
namespace {

// Shell scripts stand in for the two programs. "Gpu" in the name would make this one of the GPU's tests.
TEST(Scripts, TheDeviceCheckFailsUnlessATestPassedOnADevice) {
  Program check;
  check.executable = std::filesystem::path(KERNJIT_SOURCE_FOLDER) / "tools/gpu-check";
  const auto status = [&](const std::string& doctor, const std::string& tests) {
    for (const auto& [name, script] : {std::pair("kernjit", doctor), {"kernjit_tests", tests}}) {
      write_file(check / name, "#!/bin/sh\n" + script);
      std::filesystem::permissions(check / name, std::filesystem::perms::owner_all);
    }
    return check({".", "logs", "tests"}).status;
  };
  const std::string gpu = "echo 'gpu      ok       H100'";
  const std::string one_passed = "echo '[  PASSED  ] 1 test.'";
  EXPECT_EQ(status(gpu, one_passed), 0);
  EXPECT_EQ(status(gpu, one_passed + "; exit 1"), 1);
  EXPECT_EQ(status(gpu, "echo '[  PASSED  ] 0 tests.'; echo '[  SKIPPED ] 9 tests.'"), 1);
  EXPECT_EQ(status("echo 'gpu      lacking  no driver'", one_passed), 1);
  EXPECT_EQ(check({".", "logs", "random=0"}).status, 1);
  EXPECT_EQ(check({".", "logs"}).status, 2);
}

}  // namespace
}  // namespace jit::test
