#include "compiler/emit/emit.hpp"
#include "compiler/plan/plan_limits.hpp"
#include "compiler/spec/reader.hpp"
#include "tests/support/errors.hpp"

// A launch keeps its arguments in arrays on the stack. No op may outgrow them unnoticed.
namespace jit::test {
namespace {

TEST(LaunchLimits, AnOpCannotDeclareTooManyOperands) {
  SpecReader reader(Node::parse("{}"), {});
  const OperandRule rule{.dtypes = {DType::f32}, .shape = Shape{1}};
  for (size_t i = 0; i < kMaxOperands; ++i) reader.operand("input" + std::to_string(i), rule);
  EXPECT_TRUE(refuses([&] { reader.operand("more", rule); }, "at most 32 operands"));
}

TEST(LaunchLimits, APlanCannotHaveTooManyTensorMapsOrTooManyAxesInOne) {
  const Spec spec = Spec::parse(R"({"op": "amax", "x": {"dtype": "f32", "shape": [8]}})");
  const auto emit_maps = [&](size_t count, int rank) {
    const TensorMap map{"map", spec.parsed().operands[0].with_rank(rank), std::vector<int>(rank, 1)};
    return emit(spec, {.launches = {{.file = "base/cuda/grid.cuh", .maps = std::vector(count, map)}}},
                Target::sm_90a);
  };
  EXPECT_TRUE(holds(emit_maps(kMaxTensorMaps, kMaxMapRank).text, "TensorMap map;"));
  EXPECT_TRUE(refuses<std::logic_error>([&] { emit_maps(kMaxTensorMaps + 1, 1); }, "tensor maps"));
  EXPECT_TRUE(refuses<std::logic_error>([&] { emit_maps(1, kMaxMapRank + 1); }, "map has rank 6"));
}

}  // namespace
}  // namespace jit::test
