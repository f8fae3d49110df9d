#include <bit>

#include <fmt/format.h>

#include "compiler/ops/quantize/quantize.hpp"
#include "compiler/spec/k_groups.hpp"

namespace jit {
namespace {

constexpr i64 kLargestPad = 1 << 30;

void pad(SpecReader& spec, const std::string& key, Extent& extent) {
  const i64 multiple = spec[key].integer_or(1, 1, kLargestPad);
  if (multiple == 1 || extent.known_divisor(spec.dims()) % multiple == 0) return;
  spec.record(key, multiple);
  extent = round_up(extent, multiple);
}

Quantize::Output read_output(SpecReader& spec, const Recipe& recipe, const std::string& q,
                             const std::string& scale, const Shape& shape, bool transposed = false) {
  const bool scale_is_input = recipe.rule == Recipe::Rule::given && !transposed;
  return {spec.operand(q, {.dtypes = {recipe.format}, .shape = shape, .access = Access::write}),
          spec.operand(scale, {.dtypes = {DType::f32},
                               .shape = recipe.grid.shape_for(shape),
                               .access = scale_is_input ? Access::read : Access::write,
                               .element_aligned = true}),
          transposed};
}

Operand read_x(SpecReader& spec) {
  return spec.operand("x", {.dtypes = kFloatTypes, .min_rank = 1, .max_rank = 4});
}

OperandRule scalar(Access access = Access::read) {
  return {.dtypes = {DType::f32}, .shape = Shape{1}, .access = access, .element_aligned = true};
}

void read_scalars(SpecReader& spec, Quantize& op) {
  const Recipe& recipe = op.recipe;
  op.scale_ub = spec.optional_operand("scale_ub", scalar());
  if (op.scale_ub && !recipe.scales_by_amax()) recipe.refuse_adjustment(spec["scale_ub"]);
  if (recipe.rule == Recipe::Rule::delayed) {
    op.multiplier = spec.operand("multiplier", scalar());
    op.amax = spec.operand("amax", scalar(Access::write));
    return;
  }
  if (spec["multiplier"]) spec["multiplier"].fail("this needs the rule delayed");
  op.amax = spec.optional_operand("amax", scalar());
  if (op.amax && !recipe.scales_by_amax()) recipe.refuse_adjustment(spec["amax"]);
  if (op.amax && recipe.grid.block != ScaleGrid::Block::tensor)
    spec["amax"].fail(R"(this needs the block "tensor")");
}

// The kernel holds one row at a time, so no scale may wait for another row.
Quantize::Norm read_norm(SpecReader& spec, const Quantize& op) {
  const Node node = spec["norm"];
  node.allow_keys({"eps", "weight"});
  if (op.outputs.size() > 1) node.fail(R"(this cannot go with "transpose")");
  const ScaleGrid& grid = op.recipe.grid;
  const bool in_runs =
      grid.rows == 1 && std::has_single_bit<size_t>(grid.cols) && grid.cols >= 8 && grid.cols <= 256;
  if (grid.block == ScaleGrid::Block::tile ? !in_runs : op.workspace_bytes() != 0) {
    node.fail(
        R"(this needs the block "row" or [1, C] with C a power of two from 8 to 256, or a scale for the tensor that is static, delayed or from a given amax)");
  }
  const i64 longest = Quantize::kLongestHeldRow / size_of(op.x.dtype);
  if (op.outputs[0].q.extent(-1).constant().value_or(longest + 1) > longest)
    node.fail(fmt::format("this needs rows of a fixed length, at most {} with padding", longest));

  Quantize::Norm norm{RmsNorm::read(spec)};
  norm.weight = spec.operand(
      "weight", {.dtypes = kFloatTypes, .default_dtype = op.x.dtype, .shape = Shape{op.x.extent(-1)}});
  norm.residual = spec.optional_operand(
      "residual", {.dtypes = {op.x.dtype}, .shape = op.x.shape, .access = Access::update});
  return norm;
}

// Whether the recipe is "none", which a typed spec writes as a preset.
bool read_no_recipe(SpecReader& spec) {
  const Node recipe = spec["recipe"];
  const Node name = recipe.is_object() ? recipe["preset"] : recipe;
  if (!name.is_string() || !find_word(name.string(), {"none"})) return false;
  if (!spec["norm"]) name.fail(R"(this needs "norm"; from Python, call rms_norm)");
  for (const std::string& key : recipe.is_object() ? recipe.keys() : std::vector<std::string>()) {
    if (key != "preset" && (key != "inf_to_nan" || recipe[key].flag()))
      recipe[key].fail(R"(the recipe "none" has no fields)");
  }
  for (const char* key : {"scale", "scale_ub", "multiplier", "amax"}) {
    if (spec[key]) spec[key].fail(R"(the recipe "none" has no scales)");
  }
  spec.record("recipe", std::string("none"));
  return true;
}

// The length of the axis of x that the groups divide, once they are spread out.
Extent spread_length(SpecReader& spec, const Quantize& op, const Operand& ends, bool transpose) {
  const ScaleGrid& grid = op.recipe.grid;
  if (grid.block != ScaleGrid::Block::tile || grid.cols != kSlot)
    spec["k_ends"].fail(fmt::format("this needs blocks of {} columns", kSlot));
  if (transpose && grid.rows != 1) spec["k_ends"].fail(R"(with "transpose", this needs blocks of one row)");
  return (ceil_div(op.x.extent(transpose ? -2 : -1), kSlot) + ends.extent(0).evaluate({})) * kSlot;
}

}  // namespace

Quantize Quantize::read_cast(SpecReader& spec, const std::string& q, const Shape& shape) {
  Quantize op;
  op.recipe = Recipe::read(spec);
  read_scalars(spec, op);
  op.outputs = {read_output(spec, op.recipe, q, q + "_scale", shape)};
  return op;
}

void Quantize::refuse_cast_keys(const SpecReader& spec) {
  for (const char* key : {"out_scale", "scale_ub", "multiplier", "amax"}) {
    if (spec[key]) spec[key].fail(R"(this needs a "recipe")");
  }
}

std::unique_ptr<Op> read_quantize(SpecReader& spec) {
  auto op = std::make_unique<Quantize>();
  op->x = read_x(spec);
  op->prologue = Formula::read(spec, "prologue", "x", op->x.extent(-1), "the last axis of x");
  op->x.shape.back() = op->prologue.width(op->x.extent(-1));
  op->prologue.read_inputs(spec, op->x.shape);
  const bool casts = !read_no_recipe(spec);
  op->recipe = casts ? Recipe::read(spec) : Recipe{{ScaleGrid::Block::row}};
  const bool transpose = spec.flag("transpose");

  Shape padded = op->x.shape;
  const size_t rank = padded.size();
  op->k_ends = transpose ? read_k_ends(spec, {"norm", "row_counts"})
                         : read_k_ends(spec, {"prologue", "activation", "norm", "row_counts"});
  if (op->k_ends && !transpose) padded.back() = spread_length(spec, *op, *op->k_ends, false);
  pad(spec, "pad_to", padded.back());
  if (rank == 1) {
    const std::string_view problem = "this needs an x of rank 2 or more";
    if (spec["pad_rows_to"].integer_or(1, 1, kLargestPad) != 1) spec["pad_rows_to"].fail(problem);
    if (spec["row_counts"]) spec["row_counts"].fail(problem);
    if (transpose) spec["transpose"].fail(problem);
  } else {
    if (op->k_ends && transpose && spec["pad_rows_to"].integer_or(1, 1, kLargestPad) != 1)
      spec["pad_rows_to"].fail(R"(with "transpose", "k_ends" pads the rows itself)");
    pad(spec, "pad_rows_to", padded[rank - 2]);
    op->row_counts = spec.optional_operand(
        "row_counts",
        {.dtypes = kIndexTypes, .shape = Shape(padded.begin(), padded.end() - 2), .element_aligned = true});
  }
  read_scalars(spec, *op);

  if (casts) {
    op->outputs = {read_output(spec, op->recipe, "q", "scale", padded)};
  } else {
    op->outputs = {{spec.operand(
        "q",
        {.dtypes = kFloatTypes, .default_dtype = op->x.dtype, .shape = padded, .access = Access::write})}};
    op->recipe.format = op->outputs[0].q.dtype;
  }
  if (transpose) {
    std::swap(padded[rank - 2], padded[rank - 1]);
    if (op->k_ends) padded.back() = spread_length(spec, *op, *op->k_ends, true);
    op->outputs.push_back(read_output(spec, op->recipe, "q_t", "scale_t", padded, true));
  }
  for (const char* key : {"q_t", "scale_t"}) {
    if (!transpose && spec[key]) spec[key].fail(R"(this needs "transpose": true)");
  }
  if (spec["norm"]) op->norm = read_norm(spec, *op);
  for (const char* key : {"weight", "residual"}) {
    if (!op->norm && spec[key]) spec[key].fail(R"(this needs "norm")");
  }
  op->dims = spec.dims();
  return op;
}

std::unique_ptr<Op> read_amax(SpecReader& spec) {
  auto op = std::make_unique<Quantize>();
  op->x = read_x(spec);
  op->amax = spec.operand("amax", scalar(Access::write));
  op->dims = spec.dims();
  return op;
}

}  // namespace jit
