#include "compiler/spec/listing.hpp"

#include <algorithm>

namespace jit::listing {

std::optional<std::vector<std::string_view>> specs_in(std::string_view text) {
  if (!text.starts_with(kHead) || !text.ends_with(kTail)) return std::nullopt;
  text = text.substr(kHead.size(), text.size() - kHead.size() - kTail.size());
  text = text.substr(0, text.find_last_not_of(' ') + 1);
  std::vector<std::string_view> specs;
  while (true) {
    const std::string_view line = text.substr(0, text.find(kBetween));
    const bool whole = line.starts_with('{') && line.ends_with('}') && line.find('\n') == line.npos &&
                       std::ranges::count(line, '{') == std::ranges::count(line, '}');
    if (!whole) return std::nullopt;
    specs.push_back(line);
    if (line.size() == text.size()) return specs;
    text.remove_prefix(line.size() + kBetween.size());
  }
}

}  // namespace jit::listing
