#include <cmath>

#include <fmt/format.h>

#include "tools/kernjit/bench/products.hpp"
#include "tools/kernjit/bench/random_weights.hpp"
#include "tools/kernjit/bench/suite.hpp"

// bf16 tokens by each format of weights, on the same layers. The rival is cuBLASLt with weights in bf16.
namespace jit::tools {
namespace {

constexpr int kDraws = 8;  // Of few tokens, and of many.

std::string exponents_of(const Product& layer) {
  std::mt19937 random(1);
  std::string exponents(ceil_div(layer.n, find_format(layer.format).block_rows) * layer.k / 32, 0);
  for (char& exponent : exponents) exponent = static_cast<char>(112 + random() % 4);
  return exponents;
}

Buffer on_device(const std::vector<float>& values) {
  Buffer buffer(values.size() * sizeof(float), true);
  buffer.write(0, {reinterpret_cast<const char*>(values.data()), buffer.size()});
  return buffer;
}

// Every element against float32. Rounding to bf16 alone gives 1.7e-3 in norm.
double check(const Trial& trial, const Product& layer) {
  const WeightFormat& format = find_format(layer.format);
  std::vector<float> values;  // The weights if they are packed, and else their scales.
  if (const auto packed = RandomWeights::of(trial.workload.spec(), "b")) {
    for (i64 row = 0; row < layer.n; ++row) std::ranges::copy(packed->row(row), std::back_inserter(values));
  } else {
    for (const char exponent : exponents_of(layer)) values.push_back(std::ldexp(1.0F, exponent - 127));
  }
  const Buffer held = on_device(values), one = on_device({1}), want(layer.m * layer.n * sizeof(float), true);
  const auto floats = [](const Buffer& buffer) { return reinterpret_cast<const float*>(buffer.data()); };
  const bench::Factor a{numbers_of(trial.workload.tensor("a")), floats(one), layer.m, 1, 1, {}};
  bench::Factor b{numbers_of({held.data(), DType::f32}), floats(one), layer.n, 1, 1, {}};
  if (!format.packing)
    b = {numbers_of(trial.workload.tensor("b")),
         floats(held),
         layer.n,
         format.block_rows,
         32,
         {0, layer.k / 32, 1}};
  trial.gpu.reference_gemm(a, b, 1, layer.k, want.data());
  return trial.gpu.compare(trial.workload.tensor("out"), {want.data(), DType::f32}, layer.m * layer.n,
                           {.rtol = 0x1p-8, .atol = 4e-3, .norm = 2e-3});
}

std::vector<Step> in_bf16(const Trial& trial, const Product& layer) {
  const i64 bytes = 2 * layer.n * layer.k;
  const Buffer weights(bytes * trial.workload.sets(), true);
  trial.gpu.fill(weights, DType::bf16, 0, 0.02F);
  const auto operands = [=, &workload = trial.workload](std::string_view name, size_t set) {
    if (name == "b")
      return Tensor{weights.data() + set * bytes, DType::bf16, {layer.n, layer.k}, {layer.k, 1}};
    return name.ends_with("scale") ? Tensor{nullptr, DType::f32} : workload.tensor(name, set);
  };
  return cublaslt_rivals(trial.gpu, operands, LtScale::tensor, LtScale::tensor, false);
}

Case case_of(const Product& layer) {
  const WeightFormat& format = find_format(layer.format);
  return {.shape = fmt::format("{}x{}x{} {}", layer.m, layer.n, layer.k, format.name),
          .spec = layer.spec(),
          .flops = layer.flops(),
          .prepare =
              [=](const Trial& trial) {
                if (!format.packing) trial.workload.buffer("b_scale").write(0, exponents_of(layer));
              },
          .check = [=](const Trial& trial) { return check(trial, layer); },
          .rivals = [=](const Trial& trial) { return in_bf16(trial, layer); },
          .group = fmt::format("{}, {}", format.name, layer.m < 200 ? "up to 96 tokens" : "from 200")};
}

}  // namespace

std::vector<Suite> wide_token_suites(std::uint64_t seed) {
  Suite suite{.name = "gemm16", .in_all = false};
  LayerDraw draw(seed);
  for (const auto& [least, most] : {std::pair{1, 96}, {200, 8192}}) {
    std::vector<Product> layers =
        draw.products({.recipe = "rowwise-precise", .wide_tokens = true}, kDraws, least, most);
    for (const char* format : {"nvfp4", "mxfp4", "int4-32", "int4-zeros", "mxfp8", "32x32"}) {
      for (Product& layer : layers) {
        layer.format = format;
        suite.cases.push_back(case_of(layer));
      }
    }
  }
  return {suite};
}

}  // namespace jit::tools
