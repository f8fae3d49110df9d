#include "tests/kernels/gemm/four_bit_case.hpp"

#include <cmath>
#include <random>

namespace jit::test {
namespace {

Extents with_columns(Extents shape, std::int64_t divisor) {
  shape.back() /= divisor;
  return shape;
}

TensorSpec spec_of(DType dtype, const Extents& shape) { return {dtype, {shape.begin(), shape.end()}}; }

}  // namespace

FourBit::FourBit(Kind of_kind, const std::vector<Size>& sizes) : kind(std::move(of_kind)) {
  for (const Size& size : sizes) shape.push_back(std::get<std::int64_t>(size));
  std::mt19937 generator(count_of(shape));
  const auto below = [&](unsigned count) { return static_cast<double>(generator() % count); };
  for (std::int64_t i = 0; i < count_of(shape); ++i) {
    codes.push_back(below(16));
    if (i % kind.group != 0) continue;
    const std::int64_t of_row = 124 + i / shape.back() % 5;
    scales.push_back(kind.format == "mxfp4" ? static_cast<double>(of_row) + below(2) : (below(9) - 4) / 4);
    zeros.push_back(kind.zeros ? below(17) : 8);
  }
  for (std::int64_t i = 0; i < (shape.size() == 3 ? shape[0] : 1); ++i)
    tensor_scales.push_back(kind.format == "nvfp4" ? (1 + below(7)) / 4 : 1);
}

Pack4Spec FourBit::pack_spec() const {
  Pack4Spec spec{kind.format, spec_of(DType::u8, with_columns(shape, 2)),
                 spec_of(kind.scale_dtype, with_columns(shape, kind.group))};
  if (kind.zeros) spec.zeros.emplace();
  if (kind.format == "nvfp4") spec.tensor_scale.emplace();
  return spec;
}

tools::HostTensors FourBit::checkpoint() const {
  std::vector<double> bytes;
  for (size_t i = 0; i < codes.size(); i += 2) bytes.push_back(codes[i] + 16 * codes[i + 1]);
  const Extents groups = with_columns(shape, kind.group);
  tools::HostTensors tensors = {{"codes", tensor_of(DType::u8, with_columns(shape, 2), bytes)},
                                {"scales", tensor_of(kind.scale_dtype, groups, scales)}};
  if (kind.zeros) tensors["zeros"] = tensor_of(DType::u8, groups, zeros);
  if (kind.format == "nvfp4")
    tensors["tensor_scale"] = tensor_of(DType::f32, {std::ssize(tensor_scales)}, tensor_scales);
  return tensors;
}

tools::HostTensors FourBit::pack(Runtime& runtime) const {
  tools::HostTensors tensors = checkpoint();
  for (const OperandInfo& operand : Spec(pack_spec()).operands({})) {
    if (operand.access == Access::write) tensors[operand.name] = poisoned(operand.dtype, operand.shape);
  }
  return tools::run_spec(runtime, pack_spec(), tensors);
}

tools::HostTensors FourBit::packed_in(tools::HostTensors inputs, const std::string& name,
                                      Runtime& runtime) const {
  const tools::HostTensors outputs = pack(runtime);
  inputs[name] = outputs.at("packed");
  inputs[name + "_scale"] = outputs.at("packed_scale");
  return inputs;
}

tools::HostTensors FourBit::widened_in(tools::HostTensors inputs, const std::string& name) const {
  constexpr double kE2m1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};
  std::vector<double> values;
  for (size_t i = 0; i < codes.size(); ++i) {
    const double scale = rounded_to(kind.scale_dtype, scales[i / kind.group]);
    const double code =
        kind.format == "int4" ? codes[i] - zeros[i / kind.group] : kE2m1[static_cast<int>(codes[i])];
    values.push_back(code * (kind.format == "mxfp4" ? std::exp2(scale - 127) : scale) *
                     tensor_scales[i * tensor_scales.size() / codes.size()]);
  }
  inputs[name] = tensor_of(DType::f32, shape, values);
  inputs[name + "_scale"] = tensor_of(DType::f32, {1}, {1});
  return inputs;
}

}  // namespace jit::test
