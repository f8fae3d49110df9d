#include "compiler/spec/layers.hpp"

#include <fmt/format.h>

namespace jit {

std::optional<Extent> read_activation(SpecReader& spec, const Extent& merged, std::string_view what) {
  const Node node = spec["activation"];
  if (!node || node.word({"none", "swiglu"}) == 0) return std::nullopt;
  if (merged.known_divisor(spec.dims()) % 2 != 0) {
    node.fail(fmt::format("gate and up share {}, so {} must be even{}", what, merged.text(spec.dims()),
                          merged.constant() ? "" : R"(; promise that with "multiple_of")"));
  }
  spec.record("activation", std::string("swiglu"));
  return ceil_div(merged, 2);
}

RmsNorm RmsNorm::read(SpecReader& spec) {
  const Node node = spec["norm"];
  const RmsNorm norm{.eps = node["eps"] ? node["eps"].magnitude() : 1e-6F,
                     .one_plus = node["weight"] && node["weight"].word({"plain", "one_plus"}) == 1};
  spec.record("norm/eps", norm.eps);
  if (norm.one_plus) spec.record("norm/weight", std::string("one_plus"));
  return norm;
}

}  // namespace jit
