#include "runtime/checkpoint/json.hpp"

namespace jit {
namespace {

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

Node parse_config(std::string_view text, const std::string& source) {
  return Node::parse(quote_bare_words(text), source);
}

bool given(const Node& node) { return node && !(node.is_string() && node.string() == "null"); }

bool is_word(const Node& node, std::string_view word) {
  return node.is_string() && find_word(node.string(), {word});
}

}  // namespace jit
