#pragma once

#include <filesystem>
#include <string_view>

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
  Norm norm = Norm::none;
  Bias bias = Bias::as_configured;
  bool latent_attention = false;
  std::string_view experts_key = {};  // Of their number.
};

// A Hugging Face config.json. Whatever is wrong with it throws an InputError that gives the place.
class Config {
 public:
  static Config read(const std::filesystem::path& file);
  static Config parse(std::string_view text, const std::string& source = "");

  const ModelFamily& family() const { return *family_; }

  // A key of the language model: in text_config, else at the top, else the family's default.
  Node operator[](std::string_view key) const;
  i64 size(std::string_view key) const;
  i64 size_or(std::string_view key, i64 fallback) const;  // Also allows 0.
  bool flag(std::string_view key) const;

 private:
  Node root_, text_, defaults_;
  const ModelFamily* family_ = nullptr;
};

}  // namespace jit::tools
