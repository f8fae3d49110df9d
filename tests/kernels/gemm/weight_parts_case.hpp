#pragma once

#include "tests/kernels/gemm/fixture.hpp"
#include "tests/kernels/gemm/four_bit_case.hpp"

namespace jit::test {

// A product whose b is cut into parts. Its reference multiplies their values, joined.
struct InParts {
  GemmSpec whole;  // Each part has the type, the kind of scale and the bias of its b.
  Extents rows;
  std::optional<FourBit::Kind> kind = {};
  unsigned without_bias = 0;  // A bit for each part.

  GemmSpec spec() const;
  HostTensors inputs(const GemmInputs& wanted, Runtime& packer) const;
  void expect_exact(const HostTensors& inputs, const HostTensor& out) const;

 private:
  GemmSpec fp8_spec() const;
  FourBit four_bit(size_t part) const;
};

}  // namespace jit::test
