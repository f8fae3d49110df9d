#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "compiler/spec/node.hpp"

namespace jit::tools {

// Whether a key is there and is not null.
bool given(const Node& node);
// Whatever its letter case.
bool is_word(const Node& node, std::string_view word);

// What a model family's code says and its config.json does not.
struct ModelFamily {
  enum class Norm : std::uint8_t { none, plain, one_plus };  // Of q and k.
  enum class Bias : std::uint8_t { as_configured, qkv };

  std::string_view type;
  std::string_view defaults = "{}";  // For keys that a config leaves out.
  // A text_config is saved without any value that is the default. Elsewhere a size that is missing is an
  // error.
  std::string_view default_sizes = "{}";
  Norm norm = Norm::none;
  Bias bias = Bias::as_configured;
  bool latent_attention = false;
  std::string_view experts_key = {};  // Of their number.
  bool f32_router = false;            // Else its logits are in the activations' dtype.
};

// A Hugging Face config.json. Whatever is wrong with it throws an InputError that gives the place.
class Config {
 public:
  static Config read(const std::filesystem::path& file);
  static Config parse(std::string_view text, const std::string& source = "");

  const ModelFamily& family() const { return *family_; }

  // A key of the language model, or the family's default. Beside a text_config, the keys at the top are
  // another model's.
  Node operator[](std::string_view key) const;
  bool is_default(std::string_view key) const { return !text_[key]; }
  // A key of the whole checkpoint: at the top, else in text_config.
  Node shared(std::string_view key) const;
  // The dtypes that the top and the text_config give, under either name.
  std::vector<Node> dtypes() const;
  i64 size(std::string_view key) const;
  i64 size_or(std::string_view key, i64 fallback) const;  // Also allows 0.
  bool flag(std::string_view key) const;

 private:
  Node root_, text_, defaults_, default_sizes_;
  const ModelFamily* family_ = nullptr;
};

}  // namespace jit::tools
