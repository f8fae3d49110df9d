#include <algorithm>

#include <fmt/format.h>

#include "compiler/ops/pack4/packing.hpp"
#include "compiler/plan/op.hpp"

namespace jit {
namespace {

struct Pack4 final : Op {
  Packing packing;
  Operand codes, scales, packed, packed_scale;
  std::optional<Operand> zeros, tensor_scale;

  // With those that fill the last unit.
  Extent rows() const override { return packed.extent(0) * packed.extent(2) * Packing::kUnitRows; }
  std::vector<i64> row_limits(Target /*target*/) const override { return {}; }
  std::vector<Candidate> candidates(Target target, RowRange /*rows*/) const override {
    return {{"rows", 0, [=, this] { return Plan{.launches = {launch(target)}}; }}};
  }

  Launch launch(Target target) const {
    Launch launch{.file = template_file("pack4", "pack4", target), .threads = target == Target::cpu ? 1 : 64};
    launch.work = ceil_div(rows(), launch.threads);
    packing.describe(launch);
    launch.constant("kGroup", packing.group);
    launch.extent("rows", rows());
    launch.view("codes", codes.with_rank(3));
    launch.view("scales", scales.with_rank(3));
    if (zeros) launch.view("zeros", zeros->with_rank(3));
    launch.constant("kHasTensorScale", tensor_scale.has_value());
    if (tensor_scale) launch.view("tensor_scale", *tensor_scale);
    launch.view("packed", packed);
    launch.view("packed_scale", packed_scale.with_rank(2));
    return launch;
  }
};

// The weights' shape and their group, which the shapes of the codes and the scales imply.
void read_shapes(SpecReader& spec, Pack4& op) {
  const Node place = spec["scales"]["shape"];
  Shape& shape = op.packing.shape = op.codes.shape;
  if (!std::ranges::equal(shape.begin(), shape.end() - 1, op.scales.shape.begin(),
                          op.scales.shape.end() - 1)) {
    place.fail(fmt::format("codes is [{}], and scales may differ from that in its last extent alone",
                           text(shape, spec.dims())));
  }
  for (const Extent& extent : shape) spec.limit(spec["codes"]["shape"], extent, Packing::kLargestExtent);
  constexpr int kMostBytes = Packing::kLargestExtent / 2;
  const i64 depth = 2 * i64{fixed_extent(spec["codes"], shape.back(), "number of a row's bytes", kMostBytes)};
  const i64 groups = fixed_extent(spec["scales"], op.scales.extent(-1), "number of groups", kMostBytes);
  if (depth % groups != 0) place.fail(fmt::format("{} groups do not divide K, which is {}", groups, depth));
  shape.back() = depth;
  op.packing.group = depth / groups;
  op.packing.check_group(place);
}

}  // namespace

std::unique_ptr<Op> read_pack4(SpecReader& spec) {
  auto op = std::make_unique<Pack4>();
  Packing& packing = op->packing;
  packing.read_format(spec, spec.root(), "");
  OperandRule rule{.dtypes = {DType::u8}, .min_rank = 2, .max_rank = 3, .element_aligned = true};
  op->codes = spec.operand("codes", rule);
  packing.read_scale_dtype(spec["scales"]["dtype"]);
  rule.dtypes = packing.format->scale_dtypes;
  op->scales = spec.operand("scales", rule);
  read_shapes(spec, *op);

  if (spec["zeros"]) packing.check_zeros(spec["zeros"]);
  op->zeros = spec.optional_operand(
      "zeros", {.dtypes = {DType::u8}, .shape = op->scales.shape, .element_aligned = true});
  packing.has_zeros = op->zeros.has_value();

  if (static_cast<bool>(spec["tensor_scale"]) != packing.format->has_tensor_scale) {
    spec["tensor_scale"].fail(
        fmt::format("{} {}", packing.name(),
                    spec["tensor_scale"] ? "has no tensor_scale" : "needs this: an f32 for each matrix"));
  }
  op->tensor_scale = spec.optional_operand(
      "tensor_scale",
      {.dtypes = {DType::f32}, .shape = Shape{op->codes.with_rank(3).extent(0)}, .element_aligned = true});

  op->packed = packing.read_bytes(spec, "packed", Access::write);
  op->packed_scale = packing.read_row_scales(spec, "packed_scale", Access::write);
  return op;
}

}  // namespace jit
