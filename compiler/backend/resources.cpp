#include "compiler/backend/resources.hpp"

#include <charconv>

namespace jit {
namespace {

int number_before(std::string_view text, std::string_view unit) {
  const size_t end = text.find(unit);
  if (end == std::string_view::npos) return 0;
  int number = 0;
  std::from_chars(&text[text.rfind(' ', end - 1) + 1], &text[end], number);
  return number;
}

}  // namespace

Resources resources_of(std::string_view log, const std::string& symbol) {
  const size_t start = log.find("Function properties for " + symbol + '\n');
  if (start == std::string_view::npos) return {};
  const std::string_view report = log.substr(start, log.find('\n', log.find(" registers", start)) - start);
  return {number_before(report, " registers"), number_before(report, " bytes smem"),
          number_before(report, " bytes stack frame")};
}

}  // namespace jit
