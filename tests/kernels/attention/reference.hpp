#pragma once

#include <gtest/gtest.h>

#include "tests/kernels/attention/case.hpp"

namespace jit::test {

// Attention in float64, on the values that the cache holds. The lengths and the table in `inputs` may hold
// anything, and the starts anything that does not decrease.
class AttentionReference {
 public:
  AttentionReference(const AttentionCase& c, const tools::HostTensors& inputs);

  // Each sequence must be within 6e-3 in norm, as it would have to be alone. So that no wrong row hides in a
  // long one, each head of each row must be within 5e-2, and zeros must be zeros. The lse has the same two
  // limits.
  testing::AssertionResult matches(const tools::HostTensors& outputs) const;

 private:
  std::int64_t heads_, channels_;
  std::vector<std::int64_t> starts_;
  std::vector<double> out_, lse_;
};

}  // namespace jit::test
