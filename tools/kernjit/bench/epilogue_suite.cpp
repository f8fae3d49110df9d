#include <cmath>
#include <memory>

#include "tools/kernjit/bench/products.hpp"
#include "tools/kernjit/bench/suite.hpp"

// What an epilogue adds to the GEMMs of Llama 3 70B's MLP at tensor parallelism 8.
namespace jit::tools {
namespace {

constexpr i64 kHidden = 8192;
constexpr i64 kInner = 3584;
constexpr const char* kFactors[] = {"a", "b", "a_scale", "b_scale"};

// The unfused result is rounded to bf16 twice, and its GEMM may split K in another way.
constexpr Tolerance kBf16{.rtol = 0x1p-5, .atol = 0.25, .norm = 0.01};
constexpr Tolerance kFp8{.rtol = 0x1p-4 + 0x1p-5, .atol = 0.25, .norm = 0.035};

Product layer_of(std::string epilogue, i64 m, i64 n, i64 k) {
  return {
      .recipe = "rowwise", .m = m, .n = n, .k = k, .constant_weights = true, .epilogue = std::move(epilogue)};
}

bool casts(const Product& layer) { return layer.epilogue == "swiglu to fp8"; }

// Brings the product's rms from some hundreds to 1. Else it would hide the residual, and GELU would pass for
// ReLU.
void shrink_product(const Trial& trial, const Product& layer) {
  const float scale = 0.005F / std::sqrt(static_cast<float>(layer.k));
  trial.gpu.fill(trial.workload.buffer("b_scale"), DType::f32, scale, scale / 5);
  trial.gpu.synchronize();  // Constant weights are read early.
}

// The plain product of set 0, which is held to float32.
Workload plain_product(const Trial& trial, const Product& layer) {
  const Case plain = rowwise_gemm(layer.m, layer.n, layer.k);
  Workload workload(trial.gpu, plain.spec, {{"M", layer.m}});
  for (const char* name : kFactors) {
    const auto bytes = static_cast<i64>(workload.buffer(name).size() / workload.sets());
    trial.gpu.copy(workload.buffer(name).data(), trial.workload.buffer(name).data(), bytes, false);
  }
  trial.gpu.synchronize();
  trial.runtime.get_kernel(plain.spec)
      .launch(workload.arguments(0), trial.gpu.stream(), workload.options(false));
  plain.check({trial.runtime, trial.gpu, workload});
  return workload;
}

double check(const Trial& trial, const Product& layer) {
  const Workload plain = plain_product(trial, layer);
  const Tensor y = plain.tensor("out");
  const Tensor out = trial.workload.tensor("out");
  const i64 count = out.shape[0] * out.shape[1];
  const Buffer unfused(count * size_of(DType::bf16), true);
  const Tensor want{unfused.data(), DType::bf16, out.shape};
  if (layer.epilogue == "residual") {
    trial.gpu.add(y, trial.workload.tensor("r"), want);
  } else if (layer.epilogue == "gelu") {
    trial.gpu.gelu_tanh(y, want);
  } else {
    trial.gpu.swiglu(y, want);
  }
  if (!casts(layer)) return trial.gpu.compare(out, want, count, kBf16);

  const Buffer widened(count * sizeof(float), true);
  const Tensor got{widened.data(), DType::f32, out.shape};
  const Kernel dequantize = trial.runtime.get_kernel(DequantizeSpec{
      .q = {DType::e4m3, {"M", out.shape[1]}}, .scale = {std::array<i64, 2>{1, 128}}, .out = {DType::f32}});
  dequantize({{"q", out}, {"scale", trial.workload.tensor("out_scale")}, {"out", got}}, trial.gpu.stream());
  return trial.gpu.compare(got, want, count, kFp8);
}

// It reads the same factors, but its output may be wider.
Step rival_step(const Trial& trial, const Product& layer) {
  const Kernel kernel =
      trial.runtime.get_kernel(layer_of(casts(layer) ? "swiglu" : "", layer.m, layer.n, layer.k).spec());
  const auto own = std::make_shared<Workload>(trial.gpu, kernel.spec(), DimValues{{"M", layer.m}});
  return [=, &workload = trial.workload, stream = trial.gpu.stream()](size_t set) {
    std::vector<Argument> arguments = {{"out", own->tensor("out", set % own->sets())}};
    for (const char* name : kFactors) arguments.push_back({name, workload.tensor(name, set)});
    kernel.launch(arguments, stream, own->options(true));
  };
}

Case epilogue_case(const Product& layer) {
  Case which = rowwise_gemm(layer.m, layer.n, layer.k);
  which.shape += ' ' + layer.epilogue;
  which.spec = layer.spec();
  which.prepare = [=](const Trial& trial) { shrink_product(trial, layer); };
  which.check = [=](const Trial& trial) { return check(trial, layer); };
  which.rivals = [=](const Trial& trial) { return std::vector{rival_step(trial, layer)}; };
  return which;
}

}  // namespace

std::vector<Suite> epilogue_suites() {
  Suite suite{.name = "epilogue", .in_all = false};
  for (const i64 m : {1, 128, 4096}) {
    suite.cases.push_back(epilogue_case(layer_of("residual", m, kHidden, kInner)));
    for (const char* activation : {"gelu", "swiglu", "swiglu to fp8"})
      suite.cases.push_back(epilogue_case(layer_of(activation, m, 2 * kInner, kHidden)));
  }
  return {suite};
}

}  // namespace jit::tools
