#pragma once

#include <functional>
#include <set>
#include <string>

#include "tests/kernels/gemm/fixture.hpp"
#include "tests/kernels/gemm/four_bit_case.hpp"
#include "tests/random/draw.hpp"
#include "tests/support/tensors.hpp"
#include "tools/kernjit/run/run.hpp"

namespace jit::test {

// A valid spec, and one launch of it.
struct Sample {
  std::string spec;
  DimValues dims;
  // Outputs that are not among them start poisoned. It draws nothing, so tests of specs alone can skip it.
  std::function<HostTensors()> inputs;
  // Compares with the op's reference. `before` has the inputs, and `after` all that the kernel writes.
  std::function<void(const HostTensors& before, const HostTensors& after)> check;
  // Operands that must stay fit for TMA: left to chance, few GEMMs would reach the fast kernel.
  std::set<std::string> for_tma;
  std::set<std::string> kept_names;   // Never replaced by their values.
  std::set<std::string> fixed_names;  // Always.
  std::set<std::string> dense;        // Operands that keep the default layout.
  bool needs_wgmma = false;           // Of GPUs, only Hopper takes it.
};

// Of any op, with any names, strides and alignments.
Sample draw_sample();

// The ops' own choices. Each extent that can have a name has one, and draw_sample fixes some.
Sample draw_quantize();
Sample draw_amax();
Sample draw_clear_rows();
Sample draw_delayed_update();
Sample draw_dequantize();
Sample draw_gemm();
Sample draw_pack4();
Sample draw_moe();
Sample draw_route();
Sample draw_kv_write();
Sample draw_kv_gather();
Sample draw_attention();

// A product whose sizes are all names, with packed weights in place of its own.
Sample with_four_bits(GemmSpec spec, GemmInputs wanted);
FourBit::Kind draw_four_bit_kind();
// To pack with. A host may lack either target, and both give the same bytes.
Runtime any_runtime();

inline DType draw_float_type() { return draw::one_of({DType::bf16, DType::f16, DType::f32}); }
inline DType draw_16_bit_type() { return draw::one_of({DType::bf16, DType::f16}); }
inline DType draw_fp8_type() { return draw::one_of({DType::e4m3, DType::e5m2}); }
inline DType draw_index_type() { return draw::one_of({DType::i32, DType::i64}); }

// Counts of rows: most from 0 to `most`, and some that a kernel must clamp.
std::vector<double> draw_counts(std::int64_t count, std::int64_t most, DType dtype);

}  // namespace jit::test
