#include "tools/kernjit/bench/referee.hpp"

#include "compiler/ops/quantize/quantize.hpp"

namespace jit::tools {
namespace {

// Plans may sum in different orders, and under fast accumulation truncate at different places.
constexpr Tolerance kFloatTolerance{.rtol = 0x1p-7, .atol = 0.1, .norm = 0.01};
constexpr Tolerance kFp8Tolerance{.rtol = 0.25, .atol = 0.01, .norm = 0.01};
// A sum that differs in its last bits may round to the next FP8 code.
constexpr Tolerance kQuantizedTolerance{.rtol = 0.25, .atol = 0.25, .norm = 0.04};

}  // namespace

void Referee::check(const Step& step) {
  for (const OperandInfo& operand : workload_.operands()) {
    if (operand.access != Access::read) gpu_.fill(workload_.buffer(operand.name), operand.dtype, 1, 0);
  }
  step(0);
  for (const OperandInfo& operand : workload_.operands()) {
    if (operand.access == Access::read || operand.name == "out_scale") continue;
    const bool is_cast = operand.name == "out" && workload_.has("out_scale");
    const Buffer got = is_cast ? dequantized() : copied(operand);
    const DType dtype = is_cast ? DType::f32 : operand.dtype;
    const Buffer& want = wanted_.try_emplace(operand.name, got).first->second;
    gpu_.compare({got.data(), dtype}, {want.data(), dtype}, static_cast<i64>(got.size()) / size_of(dtype),
                 tolerance(dtype));
  }
}

Buffer Referee::copied(const OperandInfo& operand) const {
  const i64 bytes = round_up(static_cast<i64>(operand.bytes), 16);
  Buffer copy(bytes, true);
  gpu_.copy(copy.data(), workload_.tensor(operand.name).data, bytes, false);
  return copy;
}

// Codes cannot be compared: where a last bit moves a scale to the next power of two, they all halve.
Buffer Referee::dequantized() {
  const ScaleGrid& grid = cast_of(workload_.spec())->recipe.grid;
  const Tensor q = workload_.tensor("out");
  ScaleSpec scale{.block = grid.block == ScaleGrid::Block::row ? "row" : "tensor"};
  if (grid.block == ScaleGrid::Block::tile)
    scale = {std::array{grid.rows, grid.cols}, grid.layout == ScaleGrid::Layout::gemm ? "gemm" : "plain"};
  const Kernel kernel = runtime_.get_kernel(
      DequantizeSpec{.q = {q.dtype, {q.shape.begin(), q.shape.end()}, {q.strides.begin(), q.strides.end()}},
                     .scale = scale,
                     .out = {DType::f32}});
  Buffer values(kernel.spec().operands({}).back().bytes, true);
  kernel({{"q", q}, {"scale", workload_.tensor("out_scale")}, {"out", {values.data(), DType::f32, q.shape}}},
         gpu_.stream());
  return values;
}

Tolerance Referee::tolerance(DType dtype) const {
  if (quantizes_a_product(workload_.spec())) return kQuantizedTolerance;
  return size_of(dtype) == 1 ? kFp8Tolerance : kFloatTolerance;
}

}  // namespace jit::tools
