#pragma once

#include "tests/kernels/moe/reference.hpp"

namespace jit::test {

// A layer whose tokens are named "T", and data for it.
struct MoeCase {
  struct Sizes {
    std::int64_t experts, hidden, inner, top_k;
  };

  MoeSpec spec;
  reference::Recipe recipe;

  // With SwiGLU, and weights in blocks of 128 by 128.
  MoeCase(Sizes sizes, const std::string& preset, DType dtype = DType::bf16);
  void use_squared_relu(std::vector<Size> gain_shape);

  // `ids` has a row for each token. Weights are NaN where the id is negative.
  tools::HostTensors inputs(const std::vector<double>& ids, const std::vector<double>& expert_map = {}) const;
};

}  // namespace jit::test
