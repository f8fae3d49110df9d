#include "compiler/plan/plan_name.hpp"

namespace jit {

std::string chosen_settings(std::string_view name) {
  std::string chosen(name);
  for (size_t at = 0; (at = chosen.find(" stages=", at)) != std::string::npos;)
    chosen.erase(at, chosen.find(' ', at + 1) - at);
  return chosen;
}

}  // namespace jit
