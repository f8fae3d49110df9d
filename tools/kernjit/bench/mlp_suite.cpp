#include <algorithm>
#include <memory>

#include <fmt/format.h>

#include "tools/kernjit/bench/suite.hpp"

// Llama 3 70B's MLP at tensor parallelism 8. A case is the down projection, and the rest is its lead-in.
namespace jit::tools {
namespace {

constexpr i64 kHidden = bench::kNormColumns;
constexpr i64 kInner = 3584;
const ScaleSpec kRunScales{.block = std::array<i64, 2>{1, 128}, .layout = "gemm"};

Spec quantize_spec(i64 columns, std::optional<NormSpec> norm = {}) {
  return QuantizeSpec{.x = {DType::bf16, {"M", columns}}, .recipe = {"fbgemm_row"}, .norm = std::move(norm)};
}

// Who quantizes the gated product: its GEMM, with 1x128 scales, or a further kernel, with row scales.
enum class Cast : std::uint8_t { in_gemm, after };

Spec gated_spec(i64 m, Cast cast) {
  GemmSpec spec = rowwise_spec(m, 2 * kInner, kHidden);
  spec.activation = "swiglu";
  if (cast == Cast::in_gemm) spec.recipe = RecipeSpec{"te_1x128"}, spec.out = {DType::e4m3};
  return spec;
}

// From the layer's input to the down projection's, fused or not.
class Front {
 public:
  Front(const Trial& trial, i64 m, Cast cast)
      : trial_(trial),
        cast_(cast),
        projection_(rowwise_gemm(m, 2 * kInner, kHidden)),
        plain_(trial.runtime.get_kernel(projection_.spec)),
        gated_(trial.runtime.get_kernel(gated_spec(m, cast))),
        norm_and_quantize_(trial.runtime.get_kernel(quantize_spec(kHidden, NormSpec{}))),
        quantize_normed_(trial.runtime.get_kernel(quantize_spec(kHidden))),
        quantize_product_(trial.runtime.get_kernel(quantize_spec(kInner))),
        gate_and_up_(trial.gpu, plain_.spec(), {{"M", m}}),
        x_(random_bf16({m, kHidden})),
        weight_(random_bf16({kHidden})),
        normed_(random_bf16({m, kHidden})),
        product_(random_bf16({m, kInner})) {}

  void fused(size_t set, bool overlap) const {
    const size_t own = set % gate_and_up_.sets();
    norm_and_quantize_({{"x", x_},
                        {"weight", weight_},
                        {"q", gate_and_up_.tensor("a", own)},
                        {"scale", gate_and_up_.tensor("a_scale", own)}},
                       trial_.gpu.stream(), {.overlap = overlap});
    std::vector<Argument> arguments = gate_and_up_.arguments(own);
    std::ranges::find(arguments, "out", &Argument::name)->tensor =
        cast_ == Cast::after ? product_ : trial_.workload.tensor("a", set);
    if (cast_ == Cast::in_gemm) arguments.push_back({"out_scale", trial_.workload.tensor("a_scale", set)});
    gated_.launch(arguments, trial_.gpu.stream(), {.overlap = overlap});
    if (cast_ == Cast::after) quantize(quantize_product_, product_, trial_.workload, set, overlap);
  }

  void unfused(size_t set, const Step& project) const {
    const size_t own = set % gate_and_up_.sets();
    trial_.gpu.rms_norm(x_, weight_, normed_);
    quantize(quantize_normed_, normed_, gate_and_up_, own, true);
    project(own);
    trial_.gpu.swiglu(gate_and_up_.tensor("out", own), product_);
    quantize(quantize_product_, product_, trial_.workload, set, true);
  }

  Step best_rival_projection() {
    return fastest(trial_.gpu, gate_and_up_.sets(),
                   projection_.rivals({trial_.runtime, trial_.gpu, gate_and_up_}));
  }

  // The unfused projection is held to float32, and the fused product to the unfused. That rounds gate and up
  // to bf16, and the two norms may round a few activations to neighbouring codes.
  void check() {
    unfused(0, [&](size_t set) { plain_.launch(gate_and_up_.arguments(set), trial_.gpu.stream()); });
    projection_.check({trial_.runtime, trial_.gpu, gate_and_up_});
    const Tensor want = random_bf16({product_.shape[0], kInner});
    trial_.gpu.swiglu(gate_and_up_.tensor("out"), want);
    fused(0, true);
    Tolerance tolerance{.rtol = 0x1p-5, .atol = 0.1, .norm = 0.01};
    if (cast_ == Cast::in_gemm) {
      trial_.runtime.get_kernel(
          DequantizeSpec{.q = {DType::e4m3, {"M", kInner}}, .scale = kRunScales, .out = {DType::bf16}})(
          {{"q", trial_.workload.tensor("a")},
           {"scale", trial_.workload.tensor("a_scale")},
           {"out", product_}},
          trial_.gpu.stream());
      tolerance.rtol += 0x1p-4, tolerance.norm = 0.035;
    }
    trial_.gpu.compare(product_, want, product_.shape[0] * kInner, tolerance);
  }

 private:
  Tensor random_bf16(const std::vector<i64>& shape) {
    const Buffer& buffer = buffers_.emplace_back(shape.back() * (shape.size() > 1 ? shape[0] : 1) * 2, true);
    trial_.gpu.fill(buffer, DType::bf16, 0, 1);
    return {buffer.data(), DType::bf16, shape};
  }

  void quantize(const Kernel& kernel, const Tensor& x, const Workload& into, size_t set, bool overlap) const {
    const Tensor of_rows{into.tensor("a_scale", set).data, DType::f32, {x.shape[0]}};
    kernel({{"x", x}, {"q", into.tensor("a", set)}, {"scale", of_rows}}, trial_.gpu.stream(),
           {.overlap = overlap});
  }

  Trial trial_;
  Cast cast_;
  Case projection_;
  Kernel plain_, gated_, norm_and_quantize_, quantize_normed_, quantize_product_;
  Workload gate_and_up_;
  std::vector<Buffer> buffers_;
  Tensor x_, weight_, normed_, product_;
};

Case mlp_case(i64 m, Cast cast) {
  Case which = rowwise_gemm(m, kHidden, kInner);
  which.shape = fmt::format("{}x{}x{}", m, kHidden, kInner);
  if (cast == Cast::in_gemm) {
    GemmSpec spec = rowwise_spec(m, kHidden, kInner);
    spec.a_scale = kRunScales, spec.fast_accum = false;
    which.spec = spec;
  }
  which.flops *= 3;
  which.bytes = 3 * kHidden * kInner + m * (4 * kHidden);
  which.prepare = [=](const Trial& trial) { Front(trial, m, cast).check(); };
  which.lead_in = [=](const Trial& trial, Lead lead) -> Step {
    const auto front = std::make_shared<Front>(trial, m, cast);
    if (lead != Lead::rival) return [=](size_t set) { front->fused(set, lead == Lead::overlapped); };
    return [=, project = front->best_rival_projection()](size_t set) { front->unfused(set, project); };
  };
  return which;
}

}  // namespace

std::vector<Suite> mlp_suites() {
  Suite three{.name = "mlp", .in_all = false}, four{.name = "mlp-rowwise", .in_all = false};
  for (const i64 m : {1, 16, 128, 4096}) {
    three.cases.push_back(mlp_case(m, Cast::in_gemm));
    four.cases.push_back(mlp_case(m, Cast::after));
  }
  return {three, four};
}

}  // namespace jit::tools
