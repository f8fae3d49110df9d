#include "tools/kernjit/bench/products.hpp"

#include <cmath>
#include <utility>

#include <fmt/format.h>

#include "compiler/spec/words.hpp"

namespace jit::tools {
namespace {

constexpr Recipe kRecipes[] = {{"rowwise", LtScale::row, LtScale::row, true, "fbgemm_row"},
                               {"rowwise-precise", LtScale::row, LtScale::row, false, "fbgemm_row"},
                               {"tensor", LtScale::tensor, LtScale::tensor, true, "te_current"},
                               {"block", LtScale::block_1x128, LtScale::block_128x128, false, "te_1x128"},
                               {"block-1d1d", LtScale::block_1x128, LtScale::block_1x128, false, "te_1x128"}};

const WeightFormat kFormats[] = {
    {"mxfp4", PackingSpec{"mxfp4", kPackingVersion, {}}},
    {"nvfp4", PackingSpec{"nvfp4", kPackingVersion, {}}},
    {"int4", PackingSpec{"int4", kPackingVersion, {}, 128, DType::bf16}},
    {"int4-zeros", PackingSpec{"int4", kPackingVersion, {}, 128, DType::bf16, true}},
    {"mxfp8", {}, {.block = std::array<i64, 2>{1, 32}, .dtype = DType::u8}},
    {"32x32", {}, {.block = std::array<i64, 2>{32, 32}}}};

template <class Entry, size_t kCount>
const Entry& find_named(const Entry (&entries)[kCount], std::string_view what, std::string_view name) {
  Words names;
  for (const Entry& entry : entries) names.push_back(entry.name);
  if (const auto index = find_word(name, names)) return entries[*index];
  throw InputError(fmt::format("the {} is \"{}\": {}", what, name, suggest(name, names)));
}

// Widths: of the residual stream, of all query heads, of all key heads, and of the MLP.
struct Model {
  i64 hidden, query, key, inner;
  i64 least_parallelism = 1;
};

constexpr Model kModels[] = {
    {4096, 4096, 1024, 14336},       // Llama 3 8B
    {8192, 8192, 1024, 28672, 2},    // Llama 3 70B
    {16384, 16384, 1024, 53248, 8},  // Llama 3 405B
    {2560, 4096, 1024, 9728},        // Qwen3 4B
    {4096, 4096, 1024, 12288},       // Qwen3 8B
    {5120, 5120, 1024, 17408},       // Qwen3 14B
    {5120, 8192, 1024, 25600},       // Qwen3 32B
    {3584, 3584, 512, 18944},        // Qwen2.5 7B
    {5120, 4096, 1024, 32768},       // Mistral Small 24B
    {3840, 4096, 2048, 15360},       // Gemma 3 12B
    {5376, 4096, 2048, 21504},       // Gemma 3 27B
    {5120, 5120, 1280, 17920},       // Phi-4
};

// N and K. A slice that would cut a block of 128 along K is one that engines refuse.
std::vector<std::pair<i64, i64>> public_layers() {
  std::vector<std::pair<i64, i64>> layers;
  for (const Model& model : kModels) {
    for (i64 parts = model.least_parallelism; parts <= 8; parts *= 2) {
      layers.insert(layers.end(), {{(model.query + 2 * model.key) / parts, model.hidden},
                                   {model.hidden, model.query / parts},
                                   {2 * model.inner / parts, model.hidden},
                                   {model.hidden, model.inner / parts}});
    }
  }
  std::erase_if(layers, [](auto layer) { return layer.first % 64 != 0 || layer.second % 128 != 0; });
  return layers;
}

struct Epilogue {
  std::string_view name, expression;
  std::vector<std::string> inputs = {};  // With an element for each result.
  bool casts = false, in_halves = false;
};

const Epilogue kEpilogues[] = {{"residual", "y + r", {"r"}},
                               {"two inputs", "y * g + r", {"r", "g"}},
                               {"gelu", "gelu_tanh(y)"},
                               {"swiglu", "silu(gate) * up"},
                               {.name = "swiglu to fp8", .expression = "silu(gate) * up", .casts = true},
                               {.name = "gate and up", .expression = "silu(gate) * up", .in_halves = true}};

void add_epilogue(GemmSpec& spec, const Epilogue& epilogue) {
  Size& n = spec.b.shape[0];
  spec.epilogue = epilogue.expression;
  for (const std::string& name : epilogue.inputs) spec.inputs[name] = {DType::bf16, {"M", n}};
  if (epilogue.casts) spec.recipe = RecipeSpec{"vllm_group"}, spec.out = {DType::e4m3};
  if (!epilogue.in_halves) return;
  n = std::get<i64>(n) / 2;
  spec.b_parts.assign(2, {.codes = std::exchange(spec.b, {}), .scale = std::exchange(spec.b_scale, {})});
}

GemmSpec spec_with(const Product& product, const Size& batches, const Size& n, const Size& k, DimSpecs dims) {
  const Block blocks[] = {"tensor", "row", std::array<i64, 2>{1, 128}, std::array<i64, 2>{128, 128}};
  const auto scale = [&](LtScale mode) {
    return ScaleSpec{.block = blocks[static_cast<int>(mode)],
                     .layout = mode >= LtScale::block_1x128 && !product.plain_scales ? "gemm" : "plain"};
  };
  const Recipe& recipe = find_recipe(product.recipe);
  GemmSpec spec{.a = {DType::e4m3, {"M", k}},
                .b = {DType::e4m3, {n, k}},
                .a_scale = scale(recipe.a),
                .b_scale = scale(recipe.b),
                .out = {product.weight_gradient ? DType::f32 : DType::bf16},
                .accumulate = product.weight_gradient,
                .fast_accum = recipe.fast_accum,
                .constant_weights = product.constant_weights,
                .dims = std::move(dims)};
  if (product.batches != 0) spec.b.shape = {batches, n, k};
  if (product.batches != 0 && !product.stacked) spec.a.shape = {batches, "M", k};
  if (product.stacked) spec.group_sizes = TensorSpec{DType::i32};
  if (product.wide_tokens) spec.a.dtype = DType::bf16, spec.a_scale = {};
  if (!product.epilogue.empty()) add_epilogue(spec, find_named(kEpilogues, "epilogue", product.epilogue));
  if (product.format.empty()) return spec;
  const WeightFormat& format = find_format(product.format);
  spec.b_packing = format.packing;
  spec.b_scale = format.scale;
  if (spec.b_packing) {
    spec.b_packing->shape = std::exchange(spec.b, {}).shape;
  } else if (recipe.a == LtScale::block_1x128) {
    spec.a_scale.block = std::array<i64, 2>{1, 32};
  }
  return spec;
}

}  // namespace

const Recipe& find_recipe(std::string_view name) { return find_named(kRecipes, "recipe", name); }
const WeightFormat& find_format(std::string_view name) { return find_named(kFormats, "format", name); }

double Product::flops() const {
  return 2 * static_cast<double>(stacked ? m : m * std::max<i64>(batches, 1)) * static_cast<double>(n * k);
}

GemmSpec Product::spec() const { return spec_with(*this, batches, n, k, {{"M", {m, m}}}); }

GemmSpec Product::spec_of_kind() const {
  if (!format.empty() || !epilogue.empty()) return spec();
  return spec_with(*this, "B", "N", "K",
                   {{"N", {.multiple_of = 64}}, {"K", {.min = 128, .multiple_of = 128}}});
}

DimValues Product::dims_of_kind() const {
  if (!format.empty() || !epilogue.empty()) return {{"M", m}};
  DimValues dims = {{"M", m}, {"N", n}, {"K", k}};
  if (batches != 0) dims["B"] = batches;
  return dims;
}

i64 draw_rows(std::mt19937_64& random, int part, int count, i64 least, i64 most) {
  const double place = (part + std::ldexp(static_cast<double>(random() >> 11), -53)) / count;
  const auto low = static_cast<double>(least);
  return std::llround(low * std::pow(static_cast<double>(most) / low, place));
}

std::vector<Product> LayerDraw::products(const Product& kind, int count, i64 least, i64 most) {
  const auto layers = public_layers();
  std::vector<Product> result(count, kind);
  for (int i = 0; i < count; ++i) {
    result[i].m = draw_rows(random_, i, count, least, most);
    std::tie(result[i].n, result[i].k) = layers[random_() % layers.size()];
  }
  return result;
}

}  // namespace jit::tools
