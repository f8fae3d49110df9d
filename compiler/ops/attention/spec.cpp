#include <cmath>

#include <fmt/format.h>

#include "compiler/expression/scope.hpp"
#include "compiler/ops/attention/attention.hpp"

namespace jit {
namespace {

void read_caches(SpecReader& spec, Attention& op) {
  op.latent = static_cast<bool>(spec["v_channels"]);
  for (const char* key : {"v_cache", "v_scale"}) {
    if (op.latent && spec[key]) spec[key].fail(R"(with "v_channels", the values come from k_cache)");
  }
  if (!op.latent && !spec["v_cache"])
    spec["v_cache"].fail(R"(give this, or "v_channels" if the values are the first channels of k_cache)");
  const std::vector<KvCache> caches = KvCache::read(spec, !op.latent, Access::read);
  op.keys = caches.front();
  op.values = caches.back();
  if (op.latent) {
    op.values.channels = static_cast<int>(spec["v_channels"].integer(1, op.keys.channels));
    spec.record("v_channels", i64{op.values.channels});
  }

  const int heads = fixed_extent(spec["q"], op.q.extent(1), "number of heads", kMostHeads);
  if (heads % op.keys.heads != 0)
    spec["q"]["shape"].fail(fmt::format("its heads must be a multiple of k_cache's {}", op.keys.heads));
  if (op.q.extent(2) != op.keys.channels)
    spec["q"]["shape"].fail(fmt::format("the heads of k_cache have {} channels", op.keys.channels));
}

void read_sequences(SpecReader& spec, Attention& op) {
  op.table = BlockTable::read(spec);
  op.q_starts = spec.optional_operand("q_starts", op.table.list_rule(op.table.sequences() + 1));
  const auto rows = op.rows().constant();
  const auto sequences = op.table.sequences().constant();
  if (!op.q_starts && rows && sequences && rows != sequences) {
    spec["q"]["shape"].fail(
        fmt::format(R"(without "q_starts", q has one row for each of block_table's {})", *sequences));
  }
  spec.limit(spec["q"]["shape"], op.rows(), Attention::kLargestCount);
  for (const Extent& extent : op.table.blocks.shape)
    spec.limit(spec["block_table"]["shape"], extent, Attention::kLargestCount);
}

void read_softmax(SpecReader& spec, Attention& op) {
  const auto usual = static_cast<float>(1 / std::sqrt(op.keys.channels));
  op.softmax_scale = spec["softmax_scale"] ? spec["softmax_scale"].magnitude() : usual;
  if (op.softmax_scale == 0) spec["softmax_scale"].fail("expected a number above 0");
  if (op.softmax_scale != usual) spec.record("softmax_scale", op.softmax_scale);
  op.causal = spec["causal"].flag(true);
  if (!op.causal) spec.record("causal", false);
  op.window = static_cast<int>(spec["window"].integer_or(0, 1, Attention::kLargestCount));
  if (op.window != 0) spec.record("window", i64{op.window});
  op.sinks = spec.optional_operand(
      "sinks", {.dtypes = {DType::f32}, .shape = Shape{op.heads()}, .element_aligned = true});
}

void read_expressions(SpecReader& spec, Attention& op) {
  const Scope scope(spec, {"s", "q_pos", "kv_pos"});
  if (spec["score"]) op.score = scope.read(spec["score"]);
  if (op.score && op.score->text(scope.names()) == "s") op.score.reset();
  if (op.score) spec.record("score", op.score->text(scope.names()));
  if (spec["mask"]) {
    op.mask = scope.read(spec["mask"]);
    if (op.mask->uses(Attention::kLogit))
      spec["mask"].fail(R"(a mask is over q_pos and kv_pos; only "score" can use s)");
    op.mask->divide_exactly();
    spec.record("mask", op.mask->text(scope.names()));
  }
  scope.check_inputs_used({op.score.value_or(Expression()), op.mask.value_or(Expression())},
                          R"(the "score" or "mask")");
  op.inputs = read_broadcast_inputs(spec, {op.rows(), op.heads()}, "q's rows and heads");
}

void read_outputs(SpecReader& spec, Attention& op) {
  const Shape shape = {op.rows(), op.heads(), op.values.channels};
  const Shape flat = {op.rows(), shape[1] * shape[2]};
  if (spec["recipe"]) {
    op.cast = Quantize::read_cast(spec, "out", flat);
  } else {
    Quantize::refuse_cast_keys(spec);
    op.out = spec.operand("out", {.dtypes = {op.q.dtype}, .shape = shape, .access = Access::write});
  }
  if (spec.flag("return_lse")) {
    op.lse = spec.operand("lse", {.dtypes = {DType::f32},
                                  .shape = Shape{op.rows(), op.heads()},
                                  .access = Access::write,
                                  .element_aligned = true});
  } else if (spec["lse"]) {
    spec["lse"].fail(R"(this needs "return_lse": true)");
  }
  if (!op.cast) return;
  op.cast->dims = spec.dims();
  op.out = op.cast->x = spec.temporary("result", op.q.dtype, flat);
  op.out.shape = shape;
  op.out.strides = dense_strides(shape);
}

}  // namespace

std::unique_ptr<Op> read_attention(SpecReader& spec) {
  auto op = std::make_unique<Attention>();
  op->q = spec.operand("q", {.dtypes = {DType::bf16, DType::f16}, .min_rank = 3, .max_rank = 3});
  read_caches(spec, *op);
  read_sequences(spec, *op);
  read_softmax(spec, *op);
  read_expressions(spec, *op);
  op->batch_invariant = spec.flag("batch_invariant");
  read_outputs(spec, *op);
  op->dims = spec.dims();
  op->declare_temporaries(spec);
  return op;
}

}  // namespace jit
