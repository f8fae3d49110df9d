#include <algorithm>

#include <fmt/format.h>

#include "compiler/ops/gemm/gemm.hpp"
#include "compiler/spec/parsed.hpp"
#include "tools/kernjit/bench/products.hpp"
#include "tools/kernjit/bench/random_weights.hpp"
#include "tools/kernjit/bench/suite.hpp"

namespace jit::tools {
namespace {

constexpr int kSweepRows = 210;

struct Weights {
  i64 n, k;
};

// At tensor parallelism 8.
const std::vector<Weights> kLlama70B = {{1280, 8192}, {8192, 1024}, {7168, 8192}, {8192, 3584}};
const std::vector<Weights> kLlama405B = {{13312, 6656}, {13312, 16384}, {16384, 6656}, {16384, 16384}};
const std::vector<Weights> kDeepSeekV3 = {{2112, 7168},  {24576, 1536}, {32768, 512},
                                          {7168, 16384}, {4096, 7168},  {7168, 2048}};

const void* advanced(const void* data, i64 bytes) { return static_cast<const char*>(data) + bytes; }

bench::Factor reference_factor(const Workload& workload, const Gemm::Factor& factor, i64 m) {
  const Tensor codes = workload.tensor(factor.codes.name);
  const std::vector<i64> strides = evaluate(factor.scales.strides, {&m, 1});
  return {numbers_of(codes),
          static_cast<const float*>(workload.tensor(factor.scales.name).data),
          codes.shape[codes.shape.size() - 2],
          factor.grid.rows,
          factor.grid.cols,
          {strides[0], strides[1], strides[2]}};
}

// Float32 values of one matrix, after a scale of 1.
Buffer widened(const RandomWeights& weights, const Product& product) {
  std::vector<float> values = {1};
  for (i64 row = 0; row < product.n; ++row) std::ranges::copy(weights.row(row), std::back_inserter(values));
  Buffer buffer(values.size() * sizeof(float), true);
  buffer.write(0, {reinterpret_cast<const char*>(values.data()), buffer.size()});
  return buffer;
}

// Every element against float32. Rounding to bf16 alone gives 1.7e-3 in norm.
double check_product(const Trial& trial, const Product& product) {
  const i64 batches = product.stacked ? 1 : std::max<i64>(product.batches, 1);
  const i64 m = product.m;
  const Weights weights{product.n, product.k};
  if (product.weight_gradient) {
    trial.gpu.fill(trial.workload.buffer("out"), DType::f32, 0, 0);
    trial.runtime.get_kernel(trial.workload.spec()).launch(trial.workload.arguments(0), trial.gpu.stream());
  }
  const auto& op = dynamic_cast<const Gemm&>(*trial.workload.spec().parsed().op);
  const i64 count = batches * m * weights.n;
  const Buffer want(count * sizeof(float), true);
  bench::Factor a = reference_factor(trial.workload, op.a, m);
  bench::Factor b = reference_factor(trial.workload, op.b, m);
  std::optional<Buffer> unpacked;
  if (const auto packed = RandomWeights::of(trial.workload.spec(), "b")) {
    const auto* one = reinterpret_cast<const float*>(unpacked.emplace(widened(*packed, product)).data());
    b = {{one + 1, static_cast<int>(DType::f32)}, one, product.n, 1, 1, {}};
  }
  const std::byte* out = want.data();
  for (const i64 rows : op.counts ? trial.workload.indices("group_sizes") : std::vector{m}) {
    a.rows = rows;
    trial.gpu.reference_gemm(a, b, batches, weights.k, out);
    a.codes.data = advanced(a.codes.data, rows * weights.k);
    b.codes.data = advanced(b.codes.data, weights.n * weights.k);
    a.scales += rows * a.scale_stride[1];
    b.scales += b.scale_stride[0];
    out += rows * weights.n * sizeof(float);
  }
  // Fast accumulation may drop 2^-13 of the running sum, which reaches a few rms, at each 32 of K.
  const double depth = op.fast_accum ? static_cast<double>(weights.k) : 0;
  return trial.gpu.compare(
      trial.workload.tensor("out"), {want.data(), DType::f32}, count,
      {.rtol = 0x1p-8, .atol = 4e-3 + 3 * 0x1p-13 * depth / 32, .norm = 2e-3 + 2e-7 * depth});
}

Step quantize_activations(const Trial& trial, const Product& product, bool overlap) {
  const Kernel kernel =
      trial.runtime.get_kernel(QuantizeSpec{.x = {DType::bf16, product.spec().a.shape},
                                            .recipe = {std::string(find_recipe(product.recipe).preset)}});
  const Workload& workload = trial.workload;
  const Buffer x(workload.buffer("a").size() * 2, true);
  const Buffer workspace(kernel.workspace_bytes(), true);
  trial.gpu.fill(x, DType::bf16, 0, 1);
  return [=, &workload, stream = trial.gpu.stream()](size_t set) {
    const Tensor q = workload.tensor("a", set);
    kernel({{"x", {x.data() + set * (x.size() / workload.sets()), DType::bf16, q.shape}},
            {"q", q},
            {"scale", workload.tensor("a_scale", set)}},
           stream, {.workspace = workspace.data(), .workspace_bytes = workspace.size(), .overlap = overlap});
  };
}

// With row scales, per-tensor scaling counts too: it does less, and is often much faster.
std::vector<Step> rivals_with(const Trial& trial, const LtOperands& operands, const Recipe& recipe) {
  auto rivals = cublaslt_rivals(trial.gpu, operands, recipe.a, recipe.b, recipe.fast_accum);
  if (recipe.a != LtScale::row) return rivals;
  std::ranges::move(cublaslt_rivals(trial.gpu, operands, LtScale::tensor, LtScale::tensor, recipe.fast_accum),
                    std::back_inserter(rivals));
  return rivals;
}

Product with_constant_weights(std::string recipe, i64 m, Weights weights, i64 batches = 0) {
  return {std::move(recipe), m, weights.n, weights.k, batches, false, true};
}

// Whatever our scales, the rival is cuBLASLt at its fastest.
Suite sweep(const std::string& recipe, std::uint64_t seed) {
  Suite suite{.name = "sweep-" + recipe, .in_all = false};
  for (const Product& product : LayerDraw(seed).products({recipe}, kSweepRows, 1, 16384)) {
    Case& which = suite.cases.emplace_back(gemm_case(product));
    which.tokens = product.m;
    which.rivals = [=](const Trial& trial) {
      const Buffer scales(std::max(product.m, product.n) * sizeof(float), true);
      trial.gpu.fill(scales, DType::f32, 0.02F, 0.004F);
      const auto operands = [scales, &workload = trial.workload](std::string_view name, size_t set) {
        return name.ends_with("scale") ? Tensor{scales.data(), DType::f32} : workload.tensor(name, set);
      };
      return rivals_with(trial, operands, find_recipe("rowwise"));
    };
  }
  return suite;
}

// The default spec with row scales, which promotes. So does its rival.
Suite promoting_sweep(std::uint64_t seed) {
  Suite suite{.name = "sweep-precise", .in_all = false};
  for (const Product& product : LayerDraw(seed).products({"rowwise-precise"}, 30, 600, 16384))
    suite.cases.emplace_back(gemm_case(product)).tokens = product.m;
  return suite;
}

Suite weight_gradients() {
  Suite suite{.name = "wgrad", .in_all = false};
  for (const auto& [m, n, k] : {std::tuple{4096, 7168, 4096}, {14336, 4096, 8192}, {2048, 2048, 16384}}) {
    suite.cases.push_back(
        gemm_case({.recipe = "block-1d1d", .m = m, .n = n, .k = k, .weight_gradient = true}));
  }
  return suite;
}

// A call for each expert, by a caller who knows the sizes on the host. Block scaling needs rows in fours, so
// the groups are widened to that; only the time is kept.
std::vector<Step> loop_over_experts(const Trial& trial, Weights weights) {
  const Workload& workload = trial.workload;
  std::vector<Step> calls;
  for (i64 expert = 0, start = 0; const i64 size : workload.indices("group_sizes")) {
    const i64 first = start / 4 * 4;
    const i64 rows = round_up(size, 4);
    const auto operands = [=, &workload](std::string_view name, size_t set) {
      const Tensor whole = workload.tensor(name, set);
      if (name == "a_scale") return whole;
      const i64 offset = (name[0] == 'b' ? expert : first) * whole.strides[0] * size_of(whole.dtype);
      const i64 columns = whole.shape[whole.shape.size() - 1];
      return Tensor{
          advanced(whole.data, offset), whole.dtype, {name == "b" ? weights.n : rows, columns}, {columns, 1}};
    };
    if (size > 0) {
      const std::vector<Step> algorithms =
          cublaslt_rivals(trial.gpu, operands, LtScale::block_1x128, LtScale::block_128x128, false);
      if (algorithms.empty()) return {};
      calls.push_back(algorithms.front());
    }
    start += size;
    ++expert;
  }
  return {[=](size_t set) {
    for (const Step& call : calls) call(set);
  }};
}

Case grouped_case(i64 experts, i64 rows_each, Weights weights) {
  Case which = gemm_case({"block", experts * rows_each, weights.n, weights.k, experts, true});
  which.shape = fmt::format("{} groups of {}x{}x{}", experts, rows_each, weights.n, weights.k);
  which.rivals = [=](const Trial& trial) { return loop_over_experts(trial, weights); };
  return which;
}

Suite grid(std::string name, const std::vector<Weights>& layers, const std::vector<i64>& tokens,
           const std::string& recipe) {
  Suite suite{std::move(name)};
  for (const Weights weights : layers) {
    for (const i64 m : tokens) suite.cases.push_back(gemm_case(with_constant_weights(recipe, m, weights)));
  }
  return suite;
}

}  // namespace

Case gemm_case(const Product& product) {
  const std::string batch = product.batches == 0 ? "" : fmt::format("{}x", product.batches);
  return {.shape = fmt::format("{}{}x{}x{}", batch, product.m, product.n, product.k),
          .spec = product.spec(),
          .flops = product.flops(),
          .check = [=](const Trial& trial) { return check_product(trial, product); },
          .rivals =
              [=](const Trial& trial) {
                const auto operands = [&workload = trial.workload](auto name, size_t set) {
                  return workload.tensor(name, set);
                };
                return rivals_with(trial, operands, find_recipe(product.recipe));
              }};
}

Case rowwise_gemm(i64 m, i64 n, i64 k) { return gemm_case(with_constant_weights("rowwise", m, {n, k})); }

GemmSpec rowwise_spec(i64 m, i64 n, i64 k) { return with_constant_weights("rowwise", m, {n, k}).spec(); }

std::vector<Suite> gemm_suites(std::uint64_t seed) {
  Suite prefill = grid("rowwise-prefill", kLlama70B, {1024, 4096, 16384}, "rowwise");
  prefill.cases.push_back(rowwise_gemm(8192, 8192, 8192));
  Suite bmm{"bmm"};
  for (const Weights weights : {Weights{512, 128}, {128, 512}}) {
    for (const i64 batches : {16, 128}) {
      for (const i64 m : {1, 16, 128, 1024})
        bmm.cases.push_back(gemm_case(with_constant_weights("tensor", m, weights, batches)));
    }
  }
  Suite grouped{.name = "grouped", .in_all = false};
  for (const i64 rows_each : {16, 512}) {
    for (const Weights weights : {Weights{4096, 7168}, {7168, 2048}})
      grouped.cases.push_back(grouped_case(32, rows_each, weights));
  }
  return {grid("rowwise-decode", kLlama70B, {1, 16, 64, 128}, "rowwise"),
          prefill,
          grid("block-decode", kDeepSeekV3, {4, 64, 128}, "block"),
          grid("block-prefill", kDeepSeekV3, {4096}, "block"),
          bmm,
          grouped,
          sweep("rowwise", seed),
          sweep("block", seed),
          promoting_sweep(seed),
          weight_gradients()};
}

Suite listed_gemms(const GemmList& list) {
  std::vector<Weights> layers;
  std::vector<i64> tokens = list.m;
  for (const i64 n : list.n) {
    for (const i64 k : list.k) layers.push_back({n, k});
  }
  if (!list.named_shapes.empty()) {
    if (!find_word(list.named_shapes, {"llama"})) {
      throw InputError(
          fmt::format("--shapes {}: {}", list.named_shapes, suggest(list.named_shapes, {"llama"})));
    }
    for (const auto* model : {&kLlama70B, &kLlama405B})
      layers.insert(layers.end(), model->begin(), model->end());
    if (tokens.empty()) tokens = {1, 16, 32, 64, 96, 128, 16384};
  }
  if (layers.empty() != tokens.empty() || list.n.empty() != list.k.empty())
    throw InputError("--M, --N and --K go together");

  Suite suite{"gemm"};
  for (const std::string& name : list.recipes) {
    const Recipe& recipe = find_recipe(name);
    for (const i64 batches : list.batches.empty() ? std::vector<i64>{1} : list.batches) {
      for (const Weights weights : layers) {
        for (const i64 m : tokens) {
          const Product product = with_constant_weights(name, m, weights, batches == 1 ? 0 : batches);
          Case& which = suite.cases.emplace_back(gemm_case(product));
          which.shape += fmt::format(" {}", recipe.name);
          if (!list.with_quantize) continue;
          which.lead_in = [=](const Trial& trial, Lead lead) {
            return quantize_activations(trial, product, lead != Lead::serial);
          };
        }
      }
    }
  }
  return suite;
}

}  // namespace jit::tools
