#include "compiler/ops/quantize/recipe.hpp"

#include <fmt/format.h>
#include <jit/ops.hpp>

namespace jit {
namespace {

using Block = ScaleGrid::Block;
using Layout = ScaleGrid::Layout;
using Rule = Recipe::Rule;

const Words kRuleNames = {"multiplier", "divisor", "reciprocal", "static", "delayed"};

std::string_view name_of(Rule rule) { return kRuleNames[static_cast<size_t>(rule)]; }

constexpr std::pair<std::string_view, Recipe> kPresets[] = {
    {"fbgemm_row", {{Block::row}, Rule::multiplier, 1e-12F}},
    {"mslk_row", {{Block::row}, Rule::divisor, 1.0F / 512}},
    {"vllm_group", {{Block::tile, 1, 128}, Rule::divisor, 1e-10F}},
    {"deepgemm_1x128", {{Block::tile, 1, 128}, Rule::reciprocal, 1e-4F}},
    {"deepgemm_128x128", {{Block::tile, 128, 128}, Rule::reciprocal, 1e-4F}},
    {"te_1x128", {{Block::tile, 1, 128, Layout::gemm}, Rule::multiplier, 0, true}},
    {"te_128x128", {{Block::tile, 128, 128, Layout::gemm}, Rule::multiplier, 0, true}},
    {"te_current", {{Block::tensor}, Rule::multiplier}},
    {"te_delayed", {{Block::tensor}, Rule::delayed}},
    {"static", {{Block::tensor}, Rule::given}},
};

Recipe read_preset(const Node& node) {
  Words names;
  for (const auto& preset : kPresets) names.push_back(preset.first);
  return kPresets[node.word(names)].second;
}

Recipe read_fields(const Node& node) {
  node.allow_keys(split_list(RecipeSpec::kKeys));
  Recipe recipe = node["preset"] ? read_preset(node["preset"]) : Recipe();
  if (node["rule"] || !node["preset"]) recipe.rule = static_cast<Rule>(node["rule"].word(kRuleNames));
  if (!node["preset"] && !node["block"] && recipe.scales_by_amax()) {
    node["block"].fail(R"(without a preset, give "tensor", "row" or [rows, columns])");
  }
  recipe.grid.read(node["block"], node["scale_layout"]);
  if (node["format"]) recipe.format = read_dtype(node["format"], kFp8Types);
  if (node["amax_floor"]) recipe.amax_floor = node["amax_floor"].magnitude();
  recipe.pow2 = node["pow2"].flag(recipe.pow2);
  recipe.inf_to_nan = node["inf_to_nan"].flag();

  if ((recipe.rule == Rule::divisor || recipe.rule == Rule::reciprocal) && recipe.amax_floor == 0) {
    node["amax_floor"].fail(fmt::format(
        "the rule {} needs a floor above 0, or a block of zeros would divide by 0", name_of(recipe.rule)));
  }
  if (!recipe.scales_by_amax()) {
    if (recipe.grid.block != Block::tensor) {
      node["block"].fail(fmt::format(R"(the rule {} needs the block "tensor")", name_of(recipe.rule)));
    }
    if (recipe.pow2) recipe.refuse_adjustment(node["pow2"]);
    if (recipe.amax_floor != 0) recipe.refuse_adjustment(node["amax_floor"]);
  }
  return recipe;
}

}  // namespace

Recipe Recipe::read(SpecReader& spec) {
  const Node node = spec["recipe"];
  const Recipe recipe = node.is_object() ? read_fields(node) : read_preset(node);
  recipe.grid.record(spec, "recipe/block", "recipe/scale_layout");
  spec.record("recipe/format", std::string(name_of(recipe.format)));
  spec.record("recipe/rule", std::string(name_of(recipe.rule)));
  if (recipe.amax_floor != 0) spec.record("recipe/amax_floor", recipe.amax_floor);
  if (recipe.pow2) spec.record("recipe/pow2", true);
  if (recipe.inf_to_nan) spec.record("recipe/inf_to_nan", true);
  return recipe;
}

void Recipe::refuse_adjustment(const Node& key) const {
  key.fail(fmt::format("the rule {} takes its {} as it is", name_of(rule),
                       rule == Rule::given ? "scale" : "multiplier"));
}

std::string_view Recipe::rule_enumerator() const { return rule == Rule::given ? "given" : name_of(rule); }

}  // namespace jit
