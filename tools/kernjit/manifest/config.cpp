#include "tools/kernjit/manifest/config.hpp"

#include <fmt/format.h>

#include "compiler/spec/document.hpp"

namespace jit::tools {
namespace {

using Norm = ModelFamily::Norm;

constexpr i64 kLargestSize = 1 << 20;

// The defaults are those of the transformers library. Gemma 3's published configs lean on them most.
constexpr std::string_view kGemmaDefaults =
    R"({"hidden_size": 2304, "intermediate_size": 9216, "num_attention_heads": 8, "num_key_value_heads": 4,
        "head_dim": 256})";

constexpr std::string_view kQwenSizes =
    R"({"hidden_size": 4096, "intermediate_size": 22016, "num_attention_heads": 32})";

constexpr ModelFamily kFamilies[] = {
    {.type = "llama",
     .default_sizes = R"({"hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32})"},
    {.type = "mistral",
     .defaults = R"({"num_key_value_heads": 8})",
     .default_sizes = R"({"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32})"},
    {.type = "qwen2",
     .defaults = R"({"num_key_value_heads": 32})",
     .default_sizes = kQwenSizes,
     .bias = ModelFamily::Bias::qkv},
    {.type = "qwen3",
     .defaults = R"({"num_key_value_heads": 32, "head_dim": 128})",
     .default_sizes = kQwenSizes,
     .norm = Norm::plain},
    {.type = "qwen3_moe",
     .defaults = R"({"num_key_value_heads": 4})",
     .default_sizes = R"({"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 32,
                          "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8})",
     .norm = Norm::plain,
     .experts_key = "num_experts"},
    {.type = "gemma3", .defaults = kGemmaDefaults, .norm = Norm::one_plus},
    {.type = "gemma3_text", .defaults = kGemmaDefaults, .norm = Norm::one_plus},
    {.type = "deepseek_v3",
     .defaults = R"({"first_k_dense_replace": 3, "n_shared_experts": 1, "q_lora_rank": 1536,
                     "scoring_func": "sigmoid", "topk_method": "noaux_tc", "n_group": 8, "topk_group": 4,
                     "norm_topk_prob": true, "routed_scaling_factor": 2.5})",
     .default_sizes = R"({"hidden_size": 7168, "intermediate_size": 18432, "num_attention_heads": 128,
                          "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128,
                          "moe_intermediate_size": 2048, "n_routed_experts": 256, "num_experts_per_tok": 8})",
     .latent_attention = true,
     .experts_key = "n_routed_experts",
     .f32_router = true},
};

// Python writes NaN and Infinity, which are not JSON, and null, which a spec has no use for. As strings they
// pass the parser, and still fail wherever a number is needed.
std::string quote_bare_words(std::string_view text) {
  std::string result;
  size_t copied = 0;
  bool in_string = false;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text[at] == '"') in_string = !in_string;
    if (in_string && text[at] == '\\') ++at;
    if (in_string || (text[at] != 'n' && text[at] != 'N' && text[at] != 'I' && text[at] != '-')) continue;
    for (const std::string_view word : {"null", "NaN", "Infinity", "-Infinity"}) {
      if (at < copied || !text.substr(at).starts_with(word)) continue;
      result.append(text.substr(copied, at - copied)).append("\"").append(word).append("\"");
      copied = at + word.size();
    }
  }
  result.append(text.substr(copied));
  return result;
}

}  // namespace

bool given(const Node& node) { return node && !(node.is_string() && node.string() == "null"); }

bool is_word(const Node& node, std::string_view word) {
  return node.is_string() && find_word(node.string(), {word});
}

Config Config::read(const std::filesystem::path& file) { return parse(read_json_text(file), file.string()); }

Config Config::parse(std::string_view text, const std::string& source) {
  Config config;
  config.root_ = Node::parse(quote_bare_words(text), source);
  const bool nested = given(config.root_["text_config"]);
  config.text_ = nested ? config.root_["text_config"] : config.root_;
  Words types;
  for (const ModelFamily& family : kFamilies) types.push_back(family.type);
  const Node type = (given(config.text_["model_type"]) ? config.text_ : config.root_)["model_type"];
  config.family_ = &kFamilies[type.word(types)];
  const std::string origin = fmt::format("the defaults of {}", config.family_->type);
  config.defaults_ = Node::parse(config.family_->defaults, origin);
  config.default_sizes_ = Node::parse(nested ? config.family_->default_sizes : "{}", origin);
  return config;
}

Node Config::operator[](std::string_view key) const {
  for (const Node* level : {&text_, &defaults_, &default_sizes_}) {
    if ((*level)[key]) return (*level)[key];
  }
  return text_[key];
}

Node Config::shared(std::string_view key) const {
  return given(root_[key]) || !given(text_[key]) ? root_[key] : text_[key];
}

std::vector<Node> Config::dtypes() const {
  std::vector<Node> found;
  for (const Node* level : {&root_, &text_}) {
    const Node dtype = (*level)[given((*level)["dtype"]) ? "dtype" : "torch_dtype"];
    if (given(dtype) && !is_word(dtype, "auto")) found.push_back(dtype);
  }
  return found;
}

i64 Config::size(std::string_view key) const { return (*this)[key].integer(1, kLargestSize); }

i64 Config::size_or(std::string_view key, i64 fallback) const {
  return given((*this)[key]) ? (*this)[key].integer(0, kLargestSize) : fallback;
}

bool Config::flag(std::string_view key) const { return given((*this)[key]) && (*this)[key].flag(); }

}  // namespace jit::tools
