#include "tests/kernels/gemm/weight_parts_case.hpp"

#include <numeric>

namespace jit::test {
namespace {

std::string name_of_part(size_t part) { return "b" + std::to_string(part); }

// Each part's values are `matrices` runs.
std::vector<double> joined(const std::vector<std::vector<double>>& parts, std::int64_t matrices) {
  std::vector<double> all;
  for (std::int64_t matrix = 0; matrix < matrices; ++matrix) {
    for (const std::vector<double>& part : parts) {
      const std::int64_t run = std::ssize(part) / matrices;
      all.insert(all.end(), part.begin() + matrix * run, part.begin() + (matrix + 1) * run);
    }
  }
  return all;
}

}  // namespace

GemmSpec InParts::fp8_spec() const {
  GemmSpec spec = whole;
  spec.b = {};
  spec.b_scale = {};
  spec.bias.reset();
  for (size_t i = 0; i < rows.size(); ++i) {
    WeightPartSpec& part = spec.b_parts.emplace_back(whole.b, whole.b_scale, whole.bias);
    part.codes.shape.end()[-2] = rows[i];
    if ((without_bias >> i & 1) != 0) part.bias.reset();
  }
  return spec;
}

GemmSpec InParts::spec() const {
  GemmSpec spec = fp8_spec();
  for (WeightPartSpec& part : spec.b_parts) {
    if (kind) part = {.bias = part.bias, .packing = kind->packing(part.codes.shape)};
  }
  return spec;
}

// Its codes follow from its shape, so parts of one shape are turned to differ.
FourBit InParts::four_bit(size_t part) const {
  FourBit weights(kind.value(), fp8_spec().b_parts[part].codes.shape);
  for (double& code : weights.codes) code = static_cast<double>((static_cast<size_t>(code) + 5 * part) % 16);
  if (part % 2 == 1) std::ranges::reverse(weights.scales);
  return weights;
}

HostTensors InParts::inputs(const GemmInputs& wanted, Runtime& packer) const {
  HostTensors tensors = make_inputs(fp8_spec(), wanted);
  for (size_t i = 0; i < rows.size() && kind; ++i)
    tensors = four_bit(i).packed_in(tensors, name_of_part(i), packer);
  return tensors;
}

void InParts::expect_exact(const HostTensors& inputs, const HostTensor& out) const {
  Extents shape = kind ? four_bit(0).shape : inputs.at("b0").shape;
  const std::int64_t matrices = shape.size() == 3 ? shape[0] : 1;
  std::vector<std::vector<double>> weights, biases;
  for (size_t i = 0; i < rows.size(); ++i) {
    const std::string name = name_of_part(i);
    weights.push_back(kind ? values_of(four_bit(i).widened_in({}, name).at(name))
                           : reference::scaled(inputs.at(name), inputs.at(name + "_scale"), whole.b_scale));
    const auto bias = inputs.find(name + "_bias");
    biases.push_back(bias != inputs.end() ? values_of(bias->second)
                                          : std::vector<double>(matrices * rows[i]));
  }
  const std::int64_t n = shape.end()[-2] = std::reduce(rows.begin(), rows.end());
  HostTensors all = inputs;
  all["b"] = tensor_of(DType::f32, shape, joined(weights, matrices));
  all["b_scale"] = tensor_of(DType::f32, {1}, {1});
  all["bias"] = tensor_of(DType::f32, {matrices, n}, joined(biases, matrices));
  GemmSpec of_values = whole;
  of_values.b_scale = per_tensor();
  test::expect_exact(of_values, all, out);
}

}  // namespace jit::test
