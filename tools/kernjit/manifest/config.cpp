#include "tools/kernjit/manifest/config.hpp"

#include <fmt/format.h>

#include "compiler/spec/document.hpp"
#include "runtime/checkpoint/declaration.hpp"

namespace jit::tools {
namespace {

constexpr i64 kLargestSize = 1 << 20;

}  // namespace

Config Config::read(const std::filesystem::path& file) {
  Config config = parse(read_json_text(file), file.string());
  const std::filesystem::path beside = file.parent_path() / "hf_quant_config.json";
  if (std::error_code ignored; std::filesystem::exists(beside, ignored))
    config.quantization_ =
        find_declaration(config.root_, parse_config(read_json_text(beside), beside.string()));
  return config;
}

Config Config::parse(std::string_view text, const std::string& source) {
  Config config;
  config.root_ = parse_config(text, source);
  config.quantization_ = find_declaration(config.root_, {});
  const bool nested = given(config.root_["text_config"]);
  config.text_ = nested ? config.root_["text_config"] : config.root_;
  const Node type = (given(config.text_["model_type"]) ? config.text_ : config.root_)["model_type"];
  config.family_ = &family_of(type);
  const std::string origin = fmt::format("the defaults of {}", type.string());
  config.fixed_ = Node::parse(config.family_->fixed, origin);
  config.defaults_ = Node::parse(config.family_->defaults, origin);
  config.default_sizes_ = Node::parse(nested ? config.family_->default_sizes : "{}", origin);
  return config;
}

Node Config::operator[](std::string_view key) const {
  if (family_->ignores(key)) return fixed_[key];
  for (const Node* level : {&fixed_, &text_, &defaults_, &default_sizes_}) {
    if ((*level)[key]) return (*level)[key];
  }
  return text_[key];
}

std::string_view Config::one_of(std::string_view keys) const {
  const Words names = split_list(keys);
  for (const std::string_view name : names) {
    if (given((*this)[name]) && !is_default(name)) return name;
  }
  return names.back();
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
