#include <fmt/format.h>

#include "tools/kernjit/bench/suite.hpp"

namespace jit::tools {
namespace {

struct Preset {
  std::string name;
  Block block;
  std::string layout;
};

const Preset kPresets[] = {{"fbgemm_row", "row", "plain"},
                           {"mslk_row", "row", "plain"},
                           {"vllm_group", std::array<i64, 2>{1, 128}, "plain"},
                           {"te_1x128", std::array<i64, 2>{1, 128}, "gemm"},
                           {"te_128x128", std::array<i64, 2>{128, 128}, "gemm"}};

std::vector<Size> listed(const Sizes& sizes) { return {sizes.begin(), sizes.end()}; }

// Dequantizing must give x back to within half a step of e4m3. The tests hold the kernels to exact bits.
double check_round_trip(const Trial& trial, const Preset& preset, bool transposed) {
  const Tensor x = trial.workload.tensor("x");
  Tensor q = trial.workload.tensor(transposed ? "q_t" : "q");
  Tensor scale = trial.workload.tensor(transposed ? "scale_t" : "scale");
  const i64 rows = x.shape[0];
  const i64 cols = x.shape[1];
  const Buffer memory(rows * cols * sizeof(float), true);
  const Tensor back{memory.data(), DType::f32, transposed ? Sizes{cols, rows} : x.shape,
                    transposed ? Sizes{1, cols} : Sizes{cols, 1}};
  q.shape = back.shape;

  const Kernel dequantize =
      trial.runtime.get_kernel(DequantizeSpec{.q = {DType::e4m3, listed(q.shape), listed(q.strides)},
                                              .scale = {preset.block, preset.layout, listed(scale.strides)},
                                              .out = {.dtype = DType::f32, .strides = listed(back.strides)}});
  scale.shape = dequantize.operands()[1].shape;
  dequantize({{"q", q}, {"scale", scale}, {"out", back}}, trial.gpu.stream());
  return trial.gpu.compare(back, x, rows * cols, {.rtol = 0x1p-4, .atol = 1e-4, .norm = 0.03});
}

Case quantize_case(i64 rows, i64 cols, const Preset& preset, bool transpose) {
  return {.shape = fmt::format("{}x{} {}", rows, cols, preset.name),
          .spec = QuantizeSpec{.x = {DType::bf16, {"M", cols}},
                               .recipe = {preset.name},
                               .pad_to = 128,
                               .transpose = transpose,
                               .dims = {{"M", {rows, rows}}}},
          .check = [=](const Trial& trial) {
            return std::max(check_round_trip(trial, preset, false),
                            transpose ? check_round_trip(trial, preset, true) : 0);
          }};
}

}  // namespace

std::vector<Suite> quantize_suites() {
  Suite plain{"quantize"};
  Suite transposing{"quantize-transpose"};
  Suite small{.name = "quantize-small", .in_all = false};
  for (const auto& [rows, cols] : {std::pair{4096, 7168}, {16384, 8192}, {16384, 5000}}) {
    for (const Preset& preset : kPresets) {
      plain.cases.push_back(quantize_case(rows, cols, preset, false));
      if (preset.name.starts_with("te_"))
        transposing.cases.push_back(quantize_case(rows, cols, preset, true));
    }
  }
  for (const auto& [rows, cols] : {std::pair{16, 7168}, {128, 8192}}) {
    for (const Preset& preset : kPresets) small.cases.push_back(quantize_case(rows, cols, preset, false));
  }
  return {plain, transposing, small};
}

}  // namespace jit::tools
