#include <numeric>

#include "compiler/plan/op.hpp"
#include "compiler/spec/scales.hpp"

namespace jit {
namespace {

struct Dequantize final : Op {
  Operand q;
  ScaleInput scale;
  Operand out;
  std::vector<Dim> dims;

  Extent rows() const override { return product(std::span(q.shape).first(q.rank() - 1)); }
  std::vector<i64> row_limits(Target /*target*/) const override { return {}; }
  std::vector<Candidate> candidates(Target target, RowRange /*rows*/) const override {
    return {{"runs", 0, [=, this] { return Plan{.launches = {launch(target == Target::cpu)}}; }}};
  }

  Launch launch(bool cpu) const {
    const int run = cpu ? 4096 : 8;
    const int held = cpu ? 1 : 4;
    const Extent runs = rows() * ceil_div(q.extent(-1), run);
    Launch launch{.file = cpu ? "quantize/cpu/dequantize.hpp" : "quantize/cuda/dequantize.cuh",
                  .threads = cpu ? 1 : 256};
    launch.work = ceil_div(runs, i64{launch.threads} * held);
    launch.type("In", q.dtype);
    launch.type("Out", out.dtype);
    launch.constant("kRun", run);
    launch.constant("kHeld", held);
    launch.constant("kLoadWidth", std::gcd(q.vector_width(dims), 8));
    launch.constant("kStoreWidth", out.vector_width(dims));
    // Where a scale covers a whole axis its stride is 0, and any extent serves.
    launch.constant("kBlockRows", scale.grid.rows);
    launch.constant("kBlockCols", scale.grid.block == ScaleGrid::Block::tile ? scale.grid.cols : run);
    launch.extent("runs", runs);
    launch.view("q", q.with_rank(4));
    launch.view("scale", scale.grid.view(scale.operand, 4));
    launch.view("out", out.with_rank(4));
    return launch;
  }
};

}  // namespace

std::unique_ptr<Op> read_dequantize(SpecReader& spec) {
  auto op = std::make_unique<Dequantize>();
  op->q = spec.operand("q", {.dtypes = kFp8Types, .min_rank = 1, .max_rank = 4});
  op->scale = ScaleInput::read(spec, "scale", op->q);
  op->out = spec.operand("out", {.dtypes = kFloatTypes, .shape = op->q.shape, .access = Access::write});
  op->dims = spec.dims();
  return op;
}

}  // namespace jit
