#include "tools/kernjit/manifest/notes.hpp"

namespace jit::tools {

std::vector<std::string> notes_on(const Config& config, const Serving& serving) {
  const ModelFamily& family = config.family();
  std::string left = serving.fused_layers
                         ? "the norms whose result is needed in 16 bits, the embedding and lm_head"
                         : "the norms between layers, activations, the embedding and lm_head";
  if (family.has_experts())
    left +=
        serving.fused_moe ? "; the router's projection" : "; the router, and the sorting of tokens by expert";
  if (family.attention.latent) left += "; the norm and RoPE of MLA's queries";
  if (family.attention.indexer)
    left +=
        "; the indexer's weights_proj, norm, RoPE, cache and scores, and attention to the keys that it picks";
  if (family.attention.gated) left += "; attention's output gate";
  if (family.attention.linear_layers)
    left += "; linear attention's in_proj_a, in_proj_b, convolution, recurrence and gated norm";
  if (!family.not_covered.empty()) left.append("; ").append(family.not_covered);
  if (config.size_or("num_nextn_predict_layers", 0) > 0) left += "; multi-token prediction's eh_proj";
  if (given(config.shared("vision_config"))) left += "; the vision tower and its projector";
  const bool quantized = given(config.quantization());
  if (!quantized) left += "; quantizing the weights as they are loaded";

  std::vector<std::string> notes = {"not covered: " + left};
  if (quantized && !serving.recipe.empty())
    notes.emplace_back("--recipe overrides the config's quantization_config");
  if (!family.note.empty()) notes.emplace_back(family.note);
  if (family.experts.weighted_input && serving.fused_moe)
    notes.emplace_back(
        "this model weights an expert's input: multiply x by route's weight, and give moe weights of 1");
  return notes;
}

}  // namespace jit::tools
