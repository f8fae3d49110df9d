#include "compiler/spec/words.hpp"

#include <algorithm>
#include <cctype>
#include <numeric>
#include <utility>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace jit {
namespace {

std::string normalized(std::string_view typed) {
  std::string word(typed);
  word.erase(word.find_last_not_of(" \t") + 1).erase(0, word.find_first_not_of(" \t"));
  std::ranges::transform(word, word.begin(), [](unsigned char c) { return std::tolower(c); });
  return word;
}

size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 0; j < b.size(); ++j) {
      const size_t best = std::min({row[j] + 1, row[j + 1] + 1, diagonal + (letter == b[j] ? 0 : 1)});
      diagonal = std::exchange(row[j + 1], best);
    }
  }
  return row.back();
}

}  // namespace

Words split_list(std::string_view list) {
  Words words;
  for (size_t comma = 0; (comma = list.find(", ")) != std::string_view::npos; list.remove_prefix(comma + 2))
    words.push_back(list.substr(0, comma));
  words.push_back(list);
  return words;
}

std::optional<size_t> find_word(std::string_view typed, const Words& words) {
  const auto found = std::ranges::find(words, normalized(typed));
  return found == words.end() ? std::nullopt : std::optional<size_t>(found - words.begin());
}

std::string suggest(std::string_view typed, const Words& words) {
  if (words.empty()) return "none is allowed here";
  const std::string word = normalized(typed.substr(0, 64));
  const auto distance = [&](std::string_view candidate) { return edit_distance(word, candidate); };
  const std::string_view nearest = std::ranges::min(words, {}, distance);
  const bool near = distance(nearest) <= std::min(1 + word.size() / 3, nearest.size() - 1);
  return fmt::format("{}allowed: {}", near ? fmt::format("did you mean \"{}\"? ", nearest) : "",
                     fmt::join(words, ", "));
}

}  // namespace jit
