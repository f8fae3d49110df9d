#pragma once

#include <array>
#include <optional>
#include <vector>

#include "compiler/ops/kv/cache.hpp"
#include "compiler/plan/op.hpp"

namespace jit {

// The spec is read in write_spec.cpp and planned in write_plan.cpp.
struct KvWrite final : Op {
  struct Norm {
    Operand weight;
    float eps = 0;
    bool one_plus = false;
    int begin = 0, end = 0;  // Channels.
  };

  struct Rope {
    Operand cos_sin, positions;
    bool neox = true;
    int begin = 0;  // The first channel.
    int pairs = 0;
    std::optional<std::array<int, 3>> sections;
    bool interleaved = false;
  };

  // q, k or v, with all that happens to it.
  struct Part {
    Operand in;
    int heads = 0, channels = 0;
    std::optional<Norm> norm;
    std::optional<Rope> rope;
    std::optional<KvCache> cache;
    std::optional<Operand> out;  // In token order.
  };

  std::vector<Part> parts;  // k, and then v and q if they are there.
  Operand slots;
  bool divides = false;  // By a cache's scale, in place of multiplying by its reciprocal.
  std::vector<Dim> dims;

  Extent rows() const override { return slots.extent(0); }
  std::vector<i64> row_limits(Target target) const override;
  std::vector<Candidate> candidates(Target target, RowRange rows) const override;
};

}  // namespace jit
