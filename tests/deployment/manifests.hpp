#pragma once

#include <string>

#include <gtest/gtest.h>

#include "tools/kernjit/manifest/kernels.hpp"

// The manifest of a config, in forms that are easy to compare.
namespace jit::test::deployment {

using tools::Serving;

tools::ModelKernels kernels_of(const std::string& config, const Serving& serving);
std::string text_of(const std::string& config, const Serving& serving);
std::string notes_of(const std::string& config, const Serving& serving);
// The shape of each GEMM's b, with a + where it has a bias.
std::string weights_of(const std::string& config, const Serving& serving);
testing::AssertionResult is_refused(const std::string& config, const Serving& serving, std::string_view part);

// A config with more members.
std::string with(std::string config, const std::string& members);

}  // namespace jit::test::deployment
