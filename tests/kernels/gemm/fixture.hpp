#pragma once

#include "tests/kernels/gemm/reference.hpp"
#include "tests/support/targets.hpp"
#include "tests/support/tensors.hpp"

namespace jit::test {

using tools::HostTensors;

inline ScaleSpec per_tensor() { return {"tensor"}; }
inline ScaleSpec per_row() { return {"row"}; }
inline ScaleSpec per_block(std::int64_t rows, std::int64_t cols = 128, const char* layout = "plain") {
  return {std::array{rows, cols}, layout};
}

// Of e4m3 by e4m3. With a of rank 2 and b of rank 3, it has stacked groups.
GemmSpec gemm_of(std::vector<Size> a, std::vector<Size> b, ScaleSpec a_scale = per_row(),
                 ScaleSpec b_scale = per_row(), DType out = DType::bf16);

enum class Data : std::uint8_t {
  exact,     // Small integers and scales in eighths: every sum is exact in any order, on tensor cores too.
  normal,    // Random signs.
  positive,  // Errors of truncation add up.
};

struct GemmInputs {
  DimValues dims;
  std::vector<double> counts;  // group_sizes, row_counts or k_ends.
  Data data = Data::exact;
};

// Every operand. `out` is poisoned, unless the spec accumulates.
HostTensors make_inputs(const GemmSpec& spec, const GemmInputs& wanted = {});

// Each element is the reference's, rounded once, or has the bits that it had if it is to be left alone.
void expect_exact(const GemmSpec& spec, const HostTensors& inputs, const HostTensor& out);
// The relative error in norm is within `tolerance`, and no element is off by ten times its share of that.
void expect_close(const GemmSpec& spec, const HostTensors& inputs, const HostTensor& out, double tolerance);

inline constexpr double kRandomSignsTolerance = 4e-4, kPositiveTolerance = 1e-3;

class GemmFixture : public OnEachTarget {
 protected:
  // Expects the same bits on a few SMs, where each block takes several tiles, and with misaligned scales,
  // which cannot be copied in bulk.
  static HostTensor multiply(const GemmSpec& spec, const HostTensors& inputs, Runtime& from = runtime());
  static void check(const GemmSpec& spec, const GemmInputs& wanted = {}, Runtime& from = runtime());
};

}  // namespace jit::test
