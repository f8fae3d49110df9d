#include "compiler/spec/norm.hpp"

namespace jit {

RmsNorm RmsNorm::read(SpecReader& spec) {
  const Node node = spec["norm"];
  const RmsNorm norm{.eps = node["eps"] ? node["eps"].magnitude() : 1e-6F,
                     .one_plus = node["weight"] && node["weight"].word({"plain", "one_plus"}) == 1};
  spec.record("norm/eps", norm.eps);
  if (norm.one_plus) spec.record("norm/weight", std::string("one_plus"));
  return norm;
}

}  // namespace jit
