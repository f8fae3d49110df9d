#include "tests/kernels/moe/case.hpp"

#include <algorithm>
#include <cmath>

namespace jit::test {
namespace {

// Tensor cores keep 14 bits of a sum. That can move a large element of h to the neighbouring code, and its
// token by 5%. So the first product gets data that it sums exactly: whole weights, and tokens whose elements
// differ by small powers of two. Scales still vary by token and by run of columns.
double exactly_summable(double normal, size_t token, size_t column) {
  const double exponent = std::clamp(std::round(std::log2(std::abs(normal))), -1.0, 1.0);
  const double factor = static_cast<double>(4 + token % 5) / (column / 128 % 2 == 0 ? 6 : 12);
  return std::copysign(std::exp2(exponent), normal) * factor;
}

}  // namespace

MoeCase::MoeCase(Sizes sizes, const std::string& preset, DType dtype) : recipe(reference::preset(preset)) {
  const ScaleSpec blocks{std::array<std::int64_t, 2>{128, 128}};
  spec = {.x = {dtype, {"T", sizes.hidden}},
          .recipe = {preset},
          .w1 = {DType::e4m3, {sizes.experts, 2 * sizes.inner, sizes.hidden}},
          .w1_scale = blocks,
          .w2 = {DType::e4m3, {sizes.experts, sizes.hidden, sizes.inner}},
          .w2_scale = blocks,
          .ids = {DType::i32, {"T", sizes.top_k}}};
}

void MoeCase::use_squared_relu(std::vector<Size> gain_shape) {
  spec.w1.shape[1] = spec.w2.shape[2];
  spec.epilogue = reference::kSquaredRelu;
  spec.inputs = {{"gain", {DType::f32, std::move(gain_shape)}}};
}

tools::HostTensors MoeCase::inputs(const std::vector<double>& ids,
                                   const std::vector<double>& expert_map) const {
  const std::int64_t tokens = std::ssize(ids) / std::get<std::int64_t>(spec.ids.shape[1]);
  const double depth = std::sqrt(std::get<std::int64_t>(spec.x.shape[1]));
  tools::HostTensors tensors;
  for (unsigned seed = 0; const OperandInfo& operand : Spec(spec).operands({{"T", tokens}})) {
    if (operand.access != Access::read) continue;
    const std::string& name = operand.name;
    std::vector<double> values = values_of(random_tensor(DType::f32, operand.shape, ++seed));
    for (size_t i = 0; i < values.size(); ++i) {
      // Scales differ enough that a wrong one shows, and keep the sums near 1.
      if (name.ends_with("scale")) values[i] = (1 + std::abs(values[i])) / (name[0] == 'w' ? 2 * depth : 8);
      if (name == "x") values[i] = exactly_summable(values[i], i / operand.shape[1], i % operand.shape[1]);
      if (name == "w1") values[i] = std::round(values[i]);
      if (name == "weights" && ids[i] < 0) values[i] = NAN;
    }
    tensors[name] = tensor_of(operand.dtype, operand.shape,
                              name == "ids"          ? ids
                              : name == "expert_map" ? expert_map
                                                     : values);
  }
  return tensors;
}

}  // namespace jit::test
