#include <fmt/format.h>

#include "compiler/ops/gemm/cast.hpp"
#include "compiler/ops/gemm/spec.hpp"
#include "compiler/ops/moe/moe.hpp"

namespace jit {
namespace {

using Block = ScaleGrid::Block;

constexpr int kWidestExpert = 1 << 24;

// With "none" the tokens stay in 16 bits.
std::optional<Recipe> read_recipe(SpecReader& spec, const Operand& x) {
  const Node node = spec["recipe"], preset = node.is_object() ? node["preset"] : node;
  if (preset.is_string() && find_word(preset.string(), {"none"})) {
    for (const std::string& key : node.is_object() ? node.keys() : std::vector<std::string>()) {
      // A typed spec always states its flag.
      if (key != "preset" && (key != "inf_to_nan" || node[key].flag()))
        node[key].fail(R"(the recipe "none" has no settings)");
    }
    if (x.dtype == DType::f32) spec["x"]["dtype"].fail(R"(with the recipe "none", x is bf16 or f16)");
    spec.record("recipe", std::string("none"));
    return std::nullopt;
  }
  Recipe recipe = Recipe::read(spec);
  const ScaleGrid& grid = recipe.grid;
  if (recipe.rule == Recipe::Rule::delayed) spec["recipe"].fail("a layer has no delayed scaling: use static");
  if (grid.block == Block::tile &&
      (grid.rows != 1 || (grid.cols != 32 && grid.cols != 64 && grid.cols != 128 && grid.cols != 256)))
    spec["recipe"].fail(R"(the block of tokens is "tensor", "row", [1, 32], [1, 64], [1, 128] or [1, 256])");
  return recipe;
}

std::optional<Operand> read_static_scale(SpecReader& spec, const std::string& name,
                                         const std::optional<Recipe>& recipe) {
  if (recipe && recipe->rule == Recipe::Rule::given)
    return spec.operand(name, {.dtypes = {DType::f32}, .shape = Shape{1}, .element_aligned = true});
  if (spec[name]) spec[name].fail("this needs the rule static");
  return std::nullopt;
}

// As for a grouped GEMM, or "tensor" with the shape [E] for a scale for each expert.
Gemm::Factor read_weights(SpecReader& spec, const WeightCodes& weights) {
  const Operand& codes = weights.codes;
  const std::string name = codes.name + "_scale";
  const Node node = spec[name];
  ScaleGrid grid;
  grid.read(node["block"], node["layout"]);
  const bool by_expert = node["block"] && grid.block == Block::tensor && node["shape"] &&
                         node["shape"].items(1, 1)[0].integer(0, kMaxElements) != 1;
  if (!by_expert || weights.packed || size_of(codes.dtype) == 2) return read_factor(spec, weights);
  grid.record(spec, name + "/block", name + "/layout");
  const Operand scales = spec.operand(name, {.dtypes = {DType::f32},
                                             .min_rank = 1,
                                             .max_rank = 1,
                                             .element_aligned = true,
                                             .other_keys = {"block", "layout"}});
  if (scales.extent(0) != codes.extent(0))
    node["shape"].fail("expected [1], or [E] for a scale for each expert");
  return {codes, scales.with_axis(1).with_axis(1), grid};
}

void read_experts(SpecReader& spec, Moe& op, DType tokens) {
  const WeightCodes first = WeightCodes::read(spec, "w1", 3);
  const Operand& w1 = first.codes;
  const i64 experts = fixed_extent(first.holder, w1.extent(0), "number of experts", kMostExperts);
  fixed_extent(first.holder, w1.extent(1), "number of an expert's rows", kWidestExpert);
  const i64 hidden = fixed_extent(spec["x"], op.x.extent(1), "width of a token", Moe::kWidestToken);
  if (w1.extent(2) != hidden)
    first.holder["shape"].fail(fmt::format("w1 is [E, 2I, H], and x makes H {}", hidden));

  op.up.epilogue =
      Formula::read(spec, "epilogue", "y", w1.extent(1), "the rows of w1", Formula::Default::swiglu);
  const Shape down = {experts, hidden, op.up.epilogue.width(w1.extent(1))};
  const WeightCodes second = WeightCodes::read(spec, "w2", 3);
  if (second.codes.shape != down)
    second.holder["shape"].fail(
        fmt::format("w2 is [E, H, I], which w1 and the epilogue make [{}]", text(down, {})));

  op.up.epilogue.read_inputs(spec, {experts, down[2]});
  for (Operand& input : op.up.epilogue.inputs) {
    input = input.with_axis(1);
    input.shape[1] = op.choices();
  }
  for (const auto& [gemm, weights] : {std::pair{&op.up, &first}, {&op.down, &second}}) {
    weights->check_tokens(tokens, R"(use the recipe "none")");
    gemm->b = read_weights(spec, *weights);
    gemm->bias = read_bias(spec, weights->codes.name + "_bias", weights->codes);
  }
}

void read_routing(SpecReader& spec, Moe& op) {
  op.ids =
      spec.operand("ids", {.dtypes = kIndexTypes, .min_rank = 2, .max_rank = 2, .element_aligned = true});
  if (op.ids.extent(0) != op.rows())
    spec["ids"]["shape"].fail(
        fmt::format("ids has a row for each token, and x has {}", op.rows().text(spec.dims())));
  fixed_extent(spec["ids"], op.ids.extent(1), "number of a token's choices", kMostChoices);
  op.weights = spec.operand(
      "weights",
      {.dtypes = kFloatTypes, .default_dtype = DType::f32, .shape = op.ids.shape, .element_aligned = true});
  op.expert_map = spec.optional_operand(
      "expert_map", {.dtypes = {DType::i32}, .min_rank = 1, .max_rank = 1, .element_aligned = true});
}

Operand as_input(Operand operand) {
  operand.access = Access::read;
  return operand;
}

// Hands out the temporaries, and wires the steps together through them.
class Wiring {
 public:
  Wiring(SpecReader& spec, Moe& op) : spec_(spec), op_(op) {}

  Operand temporary(const std::string& name, DType dtype, const Shape& shape) {
    return op_.temporaries.emplace_back(spec_.temporary(name, dtype, shape)).tensor;
  }

  // At a pitch that TMA and cp.async take.
  Operand matrix(const std::string& name, DType dtype, const Extent& rows, const Extent& width) {
    Operand result = temporary(name, dtype, {rows, round_up(width, 16)});
    result.shape[1] = width;
    return result;
  }

  // Both GEMMs multiply rows in the dtype of x.
  void keep_16_bits() {
    const DType dtype = op_.x.dtype;
    op_.tokens = matrix("tokens", dtype, op_.rows(), op_.x.extent(1));
    const Operand h = matrix("h", dtype, op_.choices(), op_.down.k());
    op_.up.out = h.with_rank(3);
    op_.down.out = matrix("y", dtype, op_.choices(), op_.x.extent(1)).with_rank(3);
    connect(op_.up, op_.tokens);
    connect(op_.down, h);
  }

  // Returns the quantize into h.
  Quantize quantize(const Recipe& recipe, const std::optional<Operand>& x_scale,
                    const std::optional<Operand>& h_scale) {
    recipe_ = recipe;
    op_.tokens = matrix("tokens", recipe.format, op_.rows(), op_.x.extent(1));
    Quantize& cast = op_.cast.emplace(feed(op_.up, op_.tokens, x_scale));
    cast.x = op_.x;
    if (recipe.grid.block == Block::tensor && recipe.scales_by_amax()) {
      Quantize& scan = op_.scan.emplace();
      scan.x = op_.x;
      scan.dims = op_.dims;
      scan.amax = temporary("amax", DType::f32, {1});
      scan.amax->access = Access::write;
      cast.amax = as_input(*scan.amax);
    }
    return routed_rows(h_scale);
  }

 private:
  void connect(Gemm& gemm, const Operand& rows) {
    gemm.dims = op_.dims;
    gemm.a.codes = as_input(rows).with_rank(3);
    gemm.a.codes.shape[1] = op_.choices();
    gemm.groups = Gemm::Groups::stacked;
    gemm.counts = as_input(op_.counts);
  }

  // Lies within the last matrix, whose rows are `pitch` bytes apart: `offset` bytes into each row.
  Operand overlay(const std::string& name, DType dtype, i64 width, i64 offset, i64 pitch) {
    Operand result = spec_.temporary(name, dtype, {op_.choices(), width});
    result.strides[0] = pitch / size_of(dtype);
    return op_.temporaries.emplace_back(result, offset).tensor;
  }

  // Makes h and y, and returns the quantize into h. Where the first GEMM cannot do that itself, a choice has
  // one row, which holds first that GEMM's result, and then h and y side by side.
  Quantize routed_rows(const std::optional<Operand>& h_scale) {
    const DType dtype = op_.x.dtype;
    const i64 size = size_of(dtype), hidden = op_.x.extent(1).constant().value(),
              inner = op_.down.k().constant().value();
    if (op_.up.casts_itself(recipe_) || inner * size > Quantize::kLongestHeldRow) {
      Quantize cast = feed(op_.down, matrix("h", recipe_.format, op_.choices(), inner), h_scale);
      op_.down.out = matrix("y", dtype, op_.choices(), hidden).with_rank(3);
      return cast;
    }
    constexpr i64 kLine = 128;
    const i64 y_offset = round_up(inner, kLine);
    const i64 pitch = round_up(std::max(inner * size, y_offset + hidden * size), kLine);
    Operand result = matrix("routed_rows", dtype, op_.choices(), pitch / size);
    result.shape[1] = inner;
    op_.down.out = overlay("y", dtype, hidden, y_offset, pitch).with_rank(3);
    Quantize cast = feed(op_.down, overlay("h", recipe_.format, inner, 0, pitch), h_scale);
    cast.x = result;
    cast.in_place = true;
    return cast;
  }

  // The quantize into `q`, which `gemm` multiplies.
  Quantize feed(Gemm& gemm, const Operand& q, const std::optional<Operand>& static_scale) {
    Quantize cast;
    cast.recipe = recipe_;
    // These scales stay in the workspace, so they take the layout that loads fastest.
    ScaleGrid& grid = cast.recipe.grid;
    if (grid.block == Block::tile)
      grid.layout = gemm.sources ? ScaleGrid::Layout::plain : ScaleGrid::Layout::gemm;
    cast.dims = op_.dims;
    const Operand scale =
        static_scale ? *static_scale : temporary(q.name + "_scale", DType::f32, grid.shape_for(q.shape));
    cast.outputs = {{q, scale}};
    connect(gemm, q);
    gemm.a.scales = grid.view(as_input(scale), 3);
    gemm.a.grid = grid;
    return cast;
  }

  SpecReader& spec_;
  Moe& op_;
  Recipe recipe_;
};

}  // namespace

std::unique_ptr<Op> read_moe(SpecReader& spec) {
  auto op = std::make_unique<Moe>();
  op->x = spec.operand("x", {.dtypes = kFloatTypes, .min_rank = 2, .max_rank = 2});
  read_routing(spec, *op);
  spec.limit(spec["x"]["shape"], op->rows(), Gemm::kLargestExtent / std::max<i64>(op->top_k(), 16));
  const std::optional<Recipe> recipe = read_recipe(spec, op->x);
  read_experts(spec, *op, recipe ? recipe->format : op->x.dtype);
  const auto x_scale = read_static_scale(spec, "x_scale", recipe);
  const auto h_scale = read_static_scale(spec, "h_scale", recipe);
  op->out = spec.operand("out", {.dtypes = {op->x.dtype}, .shape = op->x.shape, .access = Access::write});
  op->dims = spec.dims();

  Wiring wiring(spec, *op);
  op->counts = wiring.temporary("counts", DType::i32, {op->up.batches()});
  op->places = wiring.temporary("places", DType::i32, op->ids.shape);
  op->sources = wiring.temporary("sources", DType::i32, {op->choices()});
  op->up.sources = as_input(op->sources);
  std::optional<Quantize> hidden;
  if (recipe) {
    hidden = wiring.quantize(*recipe, x_scale, h_scale);
  } else {
    wiring.keep_16_bits();
  }
  read_flags(spec, op->up);
  read_flags(spec, op->down);
  // The first GEMM lets its successor start only when all earlier kernels have ended.
  op->down.constant_weights = op->down.early_counts = true;
  if (hidden) add_cast(spec, op->up, std::move(*hidden), op->x.dtype);
  return op;
}

}  // namespace jit
