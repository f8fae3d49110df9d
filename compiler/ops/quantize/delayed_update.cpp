#include "compiler/plan/op.hpp"
#include "compiler/spec/reader.hpp"

namespace jit {
namespace {

constexpr i64 kLargestMargin = 24;  // Leaves the multiplier above 0 for every finite amax.
const Words kAlgorithms = {"max", "most_recent"};

struct DelayedUpdate final : Op {
  Operand history;
  Operand amax;
  Operand multiplier;
  DType format = DType::e4m3;
  i64 margin = 0;
  bool most_recent = false;

  Extent rows() const override { return history.extent(0); }
  std::vector<i64> row_limits(Target /*target*/) const override { return {}; }
  std::vector<Candidate> candidates(Target target, RowRange /*rows*/) const override {
    return {{"tensors", 0, [=, this] { return Plan{.launches = {launch(target == Target::cpu)}}; }}};
  }

  Launch launch(bool cpu) const {
    Launch launch{.file = cpu ? "quantize/cpu/delayed_update.hpp" : "quantize/cuda/delayed_update.cuh",
                  .work = rows(),
                  .threads = cpu ? 1 : 256};
    launch.type("Format", format);
    launch.constant("kMargin", margin);
    launch.constant("kMostRecent", most_recent);
    launch.view("history", history);
    launch.view("amax", amax);
    launch.view("multiplier", multiplier);
    return launch;
  }
};

}  // namespace

std::unique_ptr<Op> read_delayed_update(SpecReader& spec) {
  auto op = std::make_unique<DelayedUpdate>();
  op->history = spec.operand("history", {.dtypes = {DType::f32},
                                         .min_rank = 2,
                                         .max_rank = 2,
                                         .access = Access::update,
                                         .element_aligned = true});
  const Shape tensors = {op->history.extent(0)};
  op->amax = spec.operand("amax", {.dtypes = {DType::f32}, .shape = tensors, .element_aligned = true});
  op->multiplier = spec.operand(
      "multiplier",
      {.dtypes = {DType::f32}, .shape = tensors, .access = Access::update, .element_aligned = true});

  if (spec["format"]) op->format = read_dtype(spec["format"], kFp8Types);
  op->margin = spec["margin"].integer_or(0, 0, kLargestMargin);
  op->most_recent = spec["algorithm"] && spec["algorithm"].word(kAlgorithms) == 1;
  spec.record("format", std::string(name_of(op->format)));
  if (op->margin != 0) spec.record("margin", op->margin);
  if (op->most_recent) spec.record("algorithm", std::string(kAlgorithms[1]));
  return op;
}

}  // namespace jit
