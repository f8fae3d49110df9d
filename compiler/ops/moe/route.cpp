#include <fmt/format.h>

#include "compiler/ops/moe/moe.hpp"

namespace jit {
namespace {

constexpr i64 kLargestTopK = 32;  // A lane stores each.

struct Route final : Op {
  Operand logits, ids, weights;
  std::optional<Operand> bias;
  i64 experts = 0, top_k = 0, groups = 1, top_groups = 1;
  bool softmax = true, renormalize = false;
  float scale = 1;

  Extent rows() const override { return logits.extent(0); }
  std::vector<i64> row_limits(Target /*target*/) const override { return {}; }
  std::vector<Candidate> candidates(Target target, RowRange /*rows*/) const override {
    return {{"tokens", 0, [=, this] { return Plan{.launches = {launch(target)}}; }}};
  }

  Launch launch(Target target) const {
    constexpr int kWarps = 2;  // Few, so that a small batch spreads over many SMs.
    Launch launch{.file = template_file("moe", "route", target), .work = rows()};
    if (target != Target::cpu) {
      launch.threads = 32 * kWarps;
      launch.work = ceil_div(rows(), kWarps);
    }
    launch.constant("kExperts", experts);
    launch.constant("kTopK", top_k);
    launch.constant("kGroups", groups);
    launch.constant("kTopGroups", top_groups);
    launch.constant("kSoftmax", softmax);
    launch.constant("kRenormalize", renormalize);
    launch.constant("kScale", scale);
    launch.constant("kHasBias", bias.has_value());
    for (const Operand* operand : {&logits, &ids, &weights}) launch.view(operand->name, *operand);
    if (bias) launch.view("bias", *bias);
    return launch;
  }
};

void read_groups(SpecReader& spec, Route& op) {
  const i64 groups = spec["groups"].integer_or(1, 1, op.experts);
  if (op.experts % groups != 0)
    spec["groups"].fail(fmt::format("this must divide the {} experts", op.experts));
  const i64 top_groups = spec["top_groups"].integer_or(1, 1, groups);
  if (top_groups == groups) return;
  if (op.bias && groups == op.experts)
    spec["groups"].fail("with a bias a group ranks by its two best experts, and these have one each");
  spec.record("groups", op.groups = groups);
  spec.record("top_groups", op.top_groups = top_groups);
}

}  // namespace

std::unique_ptr<Op> read_route(SpecReader& spec) {
  auto op = std::make_unique<Route>();
  op->logits =
      spec.operand("logits", {.dtypes = kFloatTypes, .min_rank = 2, .max_rank = 2, .element_aligned = true});
  op->experts = fixed_extent(spec["logits"], op->logits.extent(1), "number of experts", kMostExperts);
  op->bias = spec.optional_operand("bias", {.dtypes = kFloatTypes,
                                            .default_dtype = DType::f32,
                                            .shape = Shape{op->experts},
                                            .element_aligned = true});
  read_groups(spec, *op);
  op->top_k = spec["top_k"].integer(1, kLargestTopK);
  if (const i64 open = op->experts / op->groups * op->top_groups; op->top_k > open)
    spec["top_k"].fail(fmt::format("there are only {} experts to choose from", open));
  spec.record("top_k", op->top_k);
  op->softmax = !spec["scoring"] || spec["scoring"].word({"softmax", "sigmoid"}) == 0;
  if (!op->softmax) spec.record("scoring", std::string("sigmoid"));
  op->renormalize = spec.flag("renormalize");
  if (spec["scale"]) op->scale = spec["scale"].magnitude();
  if (op->scale != 1) spec.record("scale", op->scale);

  OperandRule output{.dtypes = {DType::i32},
                     .shape = Shape{op->rows(), op->top_k},
                     .access = Access::write,
                     .element_aligned = true};
  op->ids = spec.operand("ids", output);
  output.dtypes = {DType::f32};
  op->weights = spec.operand("weights", output);
  return op;
}

}  // namespace jit
