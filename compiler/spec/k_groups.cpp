#include "compiler/spec/k_groups.hpp"

namespace jit {

std::optional<Operand> read_k_ends(SpecReader& spec, std::initializer_list<const char*> excluded) {
  constexpr int kMostGroups = 65536;
  auto ends = spec.optional_operand(
      "k_ends", {.dtypes = kIndexTypes, .min_rank = 1, .max_rank = 1, .element_aligned = true});
  if (!ends) return ends;
  fixed_extent(spec["k_ends"], ends->extent(0), "the number of groups", kMostGroups);
  for (const char* key : excluded) {
    if (spec[key]) spec[key].fail(R"(this cannot go with "k_ends")");
  }
  return ends;
}

}  // namespace jit
