#include "compiler/plan/op.hpp"
#include "compiler/spec/reader.hpp"

namespace jit {
namespace {

// The grid is fixed, since only the device knows how many rows there are to clear. Most often there are none.
constexpr int kItems = 512;

struct ClearRows final : Op {
  Operand x;
  Operand row_counts;
  std::vector<Dim> dims;

  Extent rows() const override { return x.extent(0); }
  std::vector<i64> row_limits(Target /*target*/) const override { return {}; }
  std::vector<Candidate> candidates(Target target, RowRange /*rows*/) const override {
    return {{"rows", 0, [=, this] { return Plan{.launches = {launch(target)}}; }}};
  }

  Launch launch(Target target) const {
    Launch launch{.file = template_file("quantize", "clear_rows", target),
                  .work = kItems,
                  .threads = target == Target::cpu ? 1 : 256};
    launch.type("Out", x.dtype);
    launch.constant("kItems", kItems);
    launch.constant("kStoreWidth", x.vector_width(dims));
    launch.view("x", x);
    launch.view("row_counts", row_counts.with_rank(1));
    return launch;
  }
};

}  // namespace

std::unique_ptr<Op> read_clear_rows(SpecReader& spec) {
  auto op = std::make_unique<ClearRows>();
  op->x = spec.operand("x", {.dtypes = kFloatTypes, .min_rank = 2, .max_rank = 2, .access = Access::update});
  op->row_counts =
      spec.operand("row_counts", {.dtypes = kIndexTypes, .shape = Shape{}, .element_aligned = true});
  op->dims = spec.dims();
  return op;
}

}  // namespace jit
