#pragma once

#include "tests/kernels/quantize/reference.hpp"
#include "tests/support/targets.hpp"

namespace jit::test {

using reference::kRow;
using reference::kTensor;
using reference::preset;
using tools::HostTensors;

enum class Layout : std::uint8_t {
  dense,
  pitched,       // Row-major with gaps, aligned for the widest access.
  column_major,  // Likewise.
  shifted,       // Contiguous rows, with an odd pitch and base address.
  scattered,     // Nothing contiguous and nothing aligned.
};

// An operand's object in a spec.
std::string operand_json(DType dtype, const Extents& shape, Layout layout);

// Random, with magnitudes that vary along both axes, so that neighbouring blocks get different scales.
HostTensor varied(DType dtype, const Extents& shape);
HostTensor scalar(double value);

// Reports the first element of each tensor that differs.
void expect_same_bits(const HostTensors& actual, const HostTensors& expected);

// Compares with the reference: bit for bit, unless a layer is fused.
void expect_quantized(const reference::Quantize& op, const HostTensors& inputs, const HostTensors& actual);

struct QuantizeCase {
  reference::Quantize op;
  Layout x = Layout::dense;
  Layout outputs = Layout::dense;
  std::string x_keys;  // If set, x's shape, strides and align as the spec is to have them.
  std::string keys;    // Further keys of the spec.
};

class QuantizeFixture : public OnEachTarget {
 protected:
  // A static or delayed recipe gets its scaling if `inputs` has none.
  static void check(const QuantizeCase& test, HostTensors inputs, const LaunchOptions& options = {},
                    Runtime& from = runtime());
  static void check(const QuantizeCase& test, const HostTensor& x) { check(test, {{"x", x}}); }

  static std::string spec_for(const QuantizeCase& test, const HostTensors& inputs,
                              const HostTensors& outputs = {});
};

}  // namespace jit::test
