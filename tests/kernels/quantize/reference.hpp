#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tests/support/tensors.hpp"
#include "tools/kernjit/run/run.hpp"

// quantize and dequantize as docs/quantize.md defines them, one element at a time. Nothing here comes from
// templates/ or compiler/.
namespace jit::test::reference {

// What shares a scale. 0 stands for a whole axis.
struct Block {
  std::int64_t rows, cols;

  bool operator==(const Block&) const = default;
  std::string json() const;
};
inline constexpr Block kTensor{0, 0};
inline constexpr Block kRow{1, 0};

struct Recipe {
  Block block = kRow;
  std::string rule = "multiplier";
  float amax_floor = 0;
  bool pow2 = false;
  bool gemm_layout = false;
  DType format = DType::e4m3;
  std::string preset;  // If set, the spec gets this name alone, and the reference the fields.
  bool inf_to_nan = false;

  std::string json() const;
};

const std::vector<Recipe>& presets();
Recipe preset(const std::string& name);

struct Norm {
  float eps = 0;
  bool one_plus = false;
};

struct Quantize {
  Recipe recipe;
  bool transpose = false;
  std::int64_t pad_to = 1, pad_rows_to = 1;
  bool swiglu = false;
  std::optional<Norm> norm;
};

// The unfused layer before `op`: "x" as it is then quantized, times `nudge` before it is rounded, and any
// updated "residual".
tools::HostTensors produce(const Quantize& op, const tools::HostTensors& inputs, double nudge);

// `inputs` holds x and whichever of scale, multiplier, amax, scale_ub and row_counts apply.
tools::HostTensors quantize(const Quantize& op, const tools::HostTensors& inputs);

// The largest magnitude that is not a NaN.
double amax(const std::vector<double>& values);

Extents scale_shape(const Extents& data, Block block, bool gemm_layout);
HostTensor dequantize(const HostTensor& q, const HostTensor& scale, Block block, bool gemm_layout, DType out);

}  // namespace jit::test::reference
