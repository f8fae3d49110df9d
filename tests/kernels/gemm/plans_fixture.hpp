#pragma once

#include <functional>
#include <set>

#include "compiler/ops/gemm/tile.hpp"
#include "tests/kernels/gemm/fixture.hpp"

namespace jit::test {

using Feature = std::function<bool(const GemmTile&)>;
using Features = std::vector<Feature>;

#define WITH(condition) [](const GemmTile& tile) { return condition; }

// The wgmma kernel has many families, chosen by constants. This runs them whatever the cost model says.
class GemmPlansFixture : public GemmFixture {
 protected:
  static Target target();
  // One for each feature that any has. They are drawn by lot, so that features meet in many combinations.
  // Other targets have one plan.
  static std::set<std::string> plans_with(const Spec& spec, const Features& features);
  static Runtime runtime_with(const Spec& spec, const std::string& plan);
};

}  // namespace jit::test
