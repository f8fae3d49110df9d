#include "tests/kernels/quantize/delayed_reference.hpp"

#include <algorithm>
#include <cfloat>
#include <cmath>

#include <fmt/format.h>

namespace jit::test::reference {

tools::HostTensors Update::operator()(const tools::HostTensors& inputs) const {
  const Extents shape = inputs.at("history").shape;
  const std::vector<double> amax = values_of(inputs.at("amax"));
  const std::vector<double> before = values_of(inputs.at("history"));
  std::vector<double> multipliers = values_of(inputs.at("multiplier"));
  std::vector<double> after;
  for (std::int64_t t = 0; t < shape[0]; ++t) {
    std::vector<double> row = {amax[t]};
    for (std::int64_t age = 1; age < shape[1]; ++age) row.push_back(before[t * shape[1] + age - 1]);
    after.insert(after.end(), row.begin(), row.begin() + shape[1]);
    if (algorithm == "most_recent") row.resize(1);
    const auto a = static_cast<float>(reference::amax(row));
    if (a == 0 || std::isinf(a)) continue;
    multipliers[t] = std::min(std::ldexp(format == DType::e4m3 ? 448.0F : 57344.0F, -margin) / a, FLT_MAX);
  }
  return {{"history", tensor_of(DType::f32, shape, after)},
          {"multiplier", tensor_of(DType::f32, {shape[0]}, multipliers)}};
}

std::string Update::spec(const std::string& operands) const {
  return fmt::format(R"({{"op": "delayed_update", "format": "{}", "margin": {}, "algorithm": "{}", {}}})",
                     name_of(format), margin, algorithm, operands);
}

}  // namespace jit::test::reference
