#include "compiler/plan/workspace.hpp"

namespace jit {

size_t Workspace::offset(size_t place, std::span<const i64> dims) const {
  constexpr i64 kAlign = 256;  // If the workspace has this, no row straddles more lines than it must.
  auto end = static_cast<i64>(scratch_bytes);
  i64 last_start = end;
  for (const auto& [tensor, inside] : std::span(temporaries).first(place)) {
    if (inside) continue;
    i64 bytes = size_of(tensor.dtype);
    for (const Extent& extent : tensor.shape) bytes = saturating_product(bytes, extent.evaluate(dims));
    last_start = end;
    end += round_up(bytes, kAlign);
  }
  const auto inside = place < temporaries.size() ? temporaries[place].inside : std::nullopt;
  return inside ? last_start + *inside : end;
}

std::optional<size_t> Workspace::most_bytes(std::span<const Dim> dims) const {
  constexpr i64 kUnbounded = i64{1} << 26;  // From here on, ops set limits of their own.
  std::vector<i64> highest;
  std::vector<i64> bounded;
  for (const Dim& dim : dims) {
    highest.push_back(dim.max);
    bounded.push_back(dim.max < kUnbounded ? dim.max : 0);
  }
  return bytes(highest) == bytes(bounded) ? std::optional(bytes(highest)) : std::nullopt;
}

}  // namespace jit
