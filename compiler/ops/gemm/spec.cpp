#include "compiler/ops/gemm/spec.hpp"

#include <bit>

#include <fmt/format.h>

#include "compiler/ops/gemm/cast.hpp"
#include "compiler/ops/gemm/weight_parts.hpp"
#include "compiler/spec/k_groups.hpp"

namespace jit {
namespace {

const DTypes kFactorTypes = {DType::e4m3, DType::e5m2, DType::bf16, DType::f16};

void check_shapes(SpecReader& spec, const Operand& a, const Operand& b, const Node& place) {
  const auto show = [&](const Extent& extent) { return extent.text(spec.dims()); };
  if (spec["group_sizes"]) {
    if (a.rank() != 2 || b.rank() != 3)
      spec["group_sizes"].fail("groups need a as [M, K] and b as [G, N, K]");
  } else if (a.rank() != b.rank()) {
    place.fail(fmt::format(
        "a has rank {}: both are [rows, K] or both [B, rows, K], unless group_sizes is given", a.rank()));
  } else if (a.rank() == 3 && a.extent(0) != b.extent(0)) {
    place.fail(fmt::format("b has {} batches and a has {}", show(b.extent(0)), show(a.extent(0))));
  }
  if (a.extent(-1) != b.extent(-1)) {
    place.fail(fmt::format("b is [N, K], and its K is {} while that of a is {}", show(b.extent(-1)),
                           show(a.extent(-1))));
  }
  if (spec["row_counts"] && a.rank() != 3) spec["row_counts"].fail("this needs batches: a as [B, M, K]");
  for (const Operand* operand : {&a, &b}) {
    for (const Extent& extent : operand->shape)
      spec.limit(spec[operand->name]["shape"], extent, Gemm::kLargestExtent);
  }
}

// Rounded up to a multiple of 8 with three significant bits, so that a hint that drifts asks for few kernels.
std::optional<i64> read_expected_rows(SpecReader& spec, bool grouped) {
  const Node node = spec["expected_rows"];
  if (!node) return std::nullopt;
  if (!grouped) node.fail("this is a hint for groups, and needs group_sizes or row_counts");
  const i64 given = std::max<i64>(node.integer(0, Gemm::kLargestExtent), 1);
  const i64 rows = round_up(given, std::max<i64>(static_cast<i64>(std::bit_floor<size_t>(given)) / 4, 8));
  spec.record("expected_rows", rows);
  return rows;
}

void read_cast_output(SpecReader& spec, Gemm& op, const Shape& shape) {
  if (op.accumulate) spec["accumulate"].fail(R"(FP8 cannot be added to: leave out this or "recipe")");
  Quantize cast = Quantize::read_cast(spec, "out", shape);
  op.dims = cast.dims = spec.dims();
  add_cast(spec, op, std::move(cast), DType::bf16);
}

void read_plain_output(SpecReader& spec, Gemm& op, const Shape& shape) {
  Quantize::refuse_cast_keys(spec);
  const Access access = op.accumulate ? Access::update : Access::write;
  op.out = spec.operand("out", {.dtypes = kFloatTypes, .shape = shape, .access = access}).with_rank(3);
  op.dims = spec.dims();
}

Gemm::Factor read_unpacked(SpecReader& spec, const Operand& codes, bool may_have_exponents) {
  const std::string name = codes.name + "_scale";
  if (size_of(codes.dtype) == 2) {
    if (spec[name] && !spec[name].keys().empty()) {
      spec[name].fail(fmt::format("{} is {}, which takes no scale: only e4m3 and e5m2 do", codes.name,
                                  name_of(codes.dtype)));
    }
    return {codes.with_rank(3), {}, {}};
  }
  const auto [grid, scales] = ScaleInput::read(spec, name, codes, may_have_exponents);
  if (grid.block == ScaleGrid::Block::tile && grid.cols % (Gemm::kDepth / Gemm::kMostParts) != 0) {
    spec[name]["block"].fail(
        fmt::format("a block's columns must be a multiple of {}", Gemm::kDepth / Gemm::kMostParts));
  }
  return {codes.with_rank(3), grid.view(scales, 3), grid};
}

}  // namespace

WeightCodes WeightCodes::read(SpecReader& spec, const std::string& name, int min_rank) {
  const std::string key = name + "_packing";
  if (!spec[key]) {
    const Node dtype = spec[name]["dtype"];
    if (dtype.is_string() && find_word(dtype.string(), {"u8", "uint8", "torch.uint8"}))
      dtype.fail(
          fmt::format(R"(allowed: e4m3, e5m2, bf16, f16. 4-bit weights come from pack4, with "{}")", key));
    return {
        spec.operand(name, {.dtypes = kFactorTypes, .min_rank = min_rank, .max_rank = 3}), spec[name], {}};
  }
  const Packing packing = Packing::read(spec, key);
  spec[key]["shape"].items(min_rank, 3);
  const Operand bytes = packing.read_bytes(spec, name, Access::read);
  return {{name, bytes.index, DType::e4m3, packing.shape, dense_strides(packing.shape), bytes.align,
           Access::read},
          spec[key],
          {{packing, bytes}}};
}

void WeightCodes::check_tokens(DType tokens, std::string_view remedy) const {
  if (packed && !packed->packing.format->to_fp8 && size_of(tokens) == 1)
    holder["format"].fail(
        fmt::format("FP8 cannot hold these weights, so they need 16-bit tokens: {}", remedy));
  if (size_of(codes.dtype) == 2 && tokens != codes.dtype) {
    holder["dtype"].fail(fmt::format("16-bit weights need tokens of the same dtype, and those are {}{}",
                                     name_of(tokens),
                                     size_of(tokens) == 1 ? fmt::format(": {}", remedy) : ""));
  }
}

Gemm::Factor read_factor(SpecReader& spec, const WeightCodes& weights) {
  if (!weights.packed) return read_unpacked(spec, weights.codes, true);
  const ScaleGrid grid{.block = ScaleGrid::Block::row};
  const Operand scales =
      weights.packed->packing.read_row_scales(spec, weights.codes.name + "_scale", Access::read);
  return {weights.codes.with_rank(3), grid.view(scales, 3), grid, weights.packed};
}

std::optional<Operand> read_bias(SpecReader& spec, const std::string& name, const Operand& b) {
  OperandRule rule{.dtypes = kFloatTypes, .min_rank = 1, .max_rank = 1, .element_aligned = true};
  const Node shape = spec[name]["shape"];
  if (b.rank() == 2 || !shape || shape.items(1, 2).size() == 2)
    rule.shape = Shape(b.shape.begin(), b.shape.end() - 1);
  const auto bias = spec.optional_operand(name, rule);
  if (!bias) return std::nullopt;
  if (bias->extent(-1) != b.extent(-2)) shape.fail(fmt::format("N is {}", b.extent(-2).text(spec.dims())));
  return bias->with_rank(2);
}

void read_flags(SpecReader& spec, Gemm& op) {
  for (const GemmFlag& flag : kGemmFlags) op.*flag.member = spec[flag.key].flag();
  // Scales along K that do not fold move the sum to float32 at every step, whatever is allowed.
  if (!op.a.scaled() || op.a.block_scaled() || !op.folds_scales()) op.fast_accum = false;
  for (const GemmFlag& flag : kGemmFlags) {
    if (op.*flag.member) spec.record(flag.key, true);
  }
  // 16-bit products are summed in float32, so only scales are a reason to promote.
  if (!op.a.scaled()) op.fast_accum = op.folds_scales();
}

std::unique_ptr<Op> read_gemm(SpecReader& spec) {
  const Operand a = spec.operand("a", {.dtypes = kFactorTypes, .min_rank = 2, .max_rank = 3});
  const std::vector<WeightCodes> weights = read_weight_codes(spec);
  const Operand& b = weights[0].codes;
  for (const WeightCodes& part : weights) {
    check_shapes(spec, a, part.codes, part.holder["shape"]);
    part.check_tokens(a.dtype, "give a in 16 bits");
  }
  if (spec["k_ends"] && size_of(a.dtype) == 2) spec["k_ends"].fail("this needs a in FP8");

  auto op = std::make_unique<Gemm>();
  op->a = read_unpacked(spec, a, false);
  if (spec["b"].is_array()) {
    read_weight_parts(spec, weights, *op);
  } else {
    op->b = read_factor(spec, weights[0]);
  }
  op->k_ends = read_k_ends(
      spec, {"group_sizes", "row_counts", "bias", "epilogue", "activation", "recipe", "b_packing"});
  if (spec["bias"]) op->bias = read_bias(spec, "bias", b);
  if (spec["group_sizes"] || spec["row_counts"]) {
    op->groups = spec["group_sizes"] ? Gemm::Groups::stacked : Gemm::Groups::masked;
    op->counts =
        spec.optional_operand(spec["group_sizes"] ? "group_sizes" : "row_counts",
                              {.dtypes = kIndexTypes, .shape = Shape{b.extent(0)}, .element_aligned = true});
  }
  op->expected_rows = read_expected_rows(spec, op->counts.has_value());

  read_flags(spec, *op);

  Shape out = a.shape;
  if (op->k_ends) {
    if (a.rank() != 2) spec["k_ends"].fail("this needs a as [M, K] and b as [N, K]");
    out.insert(out.begin(), op->b.codes.shape[0] = op->k_ends->extent(0));
  }
  op->epilogue = Formula::read(spec, "epilogue", "y", op->n(), "the rows of b");
  arrange_weight_parts(spec, *op);
  out.back() = op->epilogue.width(op->n());
  op->epilogue.read_inputs(spec, out);
  spec["recipe"] ? read_cast_output(spec, *op, out) : read_plain_output(spec, *op, out);
  return op;
}

}  // namespace jit
