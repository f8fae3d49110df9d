#pragma once

#include <filesystem>
#include <string_view>
#include <vector>

#include "runtime/checkpoint/json.hpp"
#include "tools/kernjit/manifest/families.hpp"

namespace jit::tools {

// A Hugging Face config.json. Whatever is wrong with it throws an InputError that gives the place.
class Config {
 public:
  // Also reads the hf_quant_config.json beside it.
  static Config read(const std::filesystem::path& file);
  static Config parse(std::string_view text, const std::string& source = "");

  const ModelFamily& family() const { return *family_; }

  // Wherever the checkpoint declares it. It is not given for a 16-bit model.
  const Node& quantization() const { return quantization_; }

  // A key of the language model, or the family's default. Beside a text_config, the keys at the top are
  // another model's.
  Node operator[](std::string_view key) const;
  bool is_default(std::string_view key) const { return !text_[key]; }
  bool is_fixed(std::string_view key) const { return static_cast<bool>(fixed_[key]); }
  // The first of "a, b, c" that is given, or else the last.
  std::string_view one_of(std::string_view keys) const;
  // A key of the whole checkpoint: at the top, else in text_config.
  Node shared(std::string_view key) const;
  // The dtypes that the top and the text_config give, under either name.
  std::vector<Node> dtypes() const;
  i64 size(std::string_view key) const;
  i64 size_or(std::string_view key, i64 fallback) const;  // Also allows 0.
  bool flag(std::string_view key) const;

 private:
  Node root_, quantization_, text_, fixed_, defaults_, default_sizes_;
  const ModelFamily* family_ = nullptr;
};

}  // namespace jit::tools
