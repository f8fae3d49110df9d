#include <algorithm>

#include <fmt/format.h>

#include "compiler/gemm/gemm.hpp"
#include "compiler/spec/parsed.hpp"
#include "tools/bench/cublaslt.hpp"
#include "tools/bench/suite.hpp"

namespace jit::tools {
namespace {

struct Recipe {
  std::string_view name;
  LtScale a, b;
  bool fast_accum;
  std::string_view preset;  // That quantizes the activations.
};

constexpr Recipe kRowwise{"rowwise", LtScale::row, LtScale::row, true, "fbgemm_row"};
constexpr Recipe kTensor{"tensor", LtScale::tensor, LtScale::tensor, true, "te_current"};
constexpr Recipe kBlock{"block", LtScale::block_1x128, LtScale::block_128x128, false, "te_1x128"};
constexpr Recipe kRecipes[] = {kRowwise,
                               {"rowwise-precise", LtScale::row, LtScale::row, false, "fbgemm_row"},
                               kTensor,
                               kBlock,
                               {"block-1d1d", LtScale::block_1x128, LtScale::block_1x128, false, "te_1x128"}};

constexpr std::string_view kScaleKeys[] = {R"("block": "tensor")", R"("block": "row")",
                                           R"("block": [1, 128], "layout": "gemm")",
                                           R"("block": [128, 128], "layout": "gemm")"};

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

// Every element against float32. Rounding to bf16 alone gives 1.7e-3 in norm.
double check_product(const Trial& trial, i64 batches, i64 m, Weights weights) {
  const auto& op = dynamic_cast<const Gemm&>(*trial.workload.spec().parsed().op);
  const i64 count = batches * m * weights.n;
  const Buffer want(count * sizeof(float), true);
  bench::Factor a = reference_factor(trial.workload, op.a, m);
  bench::Factor b = reference_factor(trial.workload, op.b, m);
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

Step quantize_activations(const Trial& trial, const std::string& shape, std::string_view preset,
                          bool overlap) {
  const Kernel kernel = trial.runtime.get_kernel(fmt::format(
      R"({{"op": "quantize", "x": {{"dtype": "bf16", "shape": {}}}, "recipe": "{}"}})", shape, preset));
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

// `batches` is 0 for a plain matrix.
Case gemm_case(i64 batches, i64 m, Weights weights, const Recipe& recipe, bool with_quantize = false) {
  const std::string batch = batches == 0 ? "" : fmt::format("{}, ", batches);
  const std::string a_shape = fmt::format(R"([{}"M", {}])", batch, weights.k);
  const i64 matrices = std::max<i64>(batches, 1);
  Case which{
      .shape =
          fmt::format("{}{}x{}x{}", batches == 0 ? "" : fmt::format("{}x", batches), m, weights.n, weights.k),
      .spec = fmt::format(
          R"({{"op": "gemm", "a": {{"dtype": "e4m3", "shape": {0}}}, )"
          R"("b": {{"dtype": "e4m3", "shape": [{1}{2}, {3}]}}, "a_scale": {{{4}}}, "b_scale": {{{5}}}, )"
          R"("out": {{"dtype": "bf16"}}, "fast_accum": {6}, "constant_weights": true, "dims": {{"M": [{7}, {7}]}}}})",
          a_shape, batch, weights.n, weights.k, kScaleKeys[static_cast<int>(recipe.a)],
          kScaleKeys[static_cast<int>(recipe.b)], recipe.fast_accum, m),
      .flops = 2 * static_cast<double>(matrices * m) * static_cast<double>(weights.n * weights.k),
      .check = [=](const Trial& trial) { return check_product(trial, matrices, m, weights); },
      .rivals =
          [=](const Trial& trial) {
            const LtOperands operands = [&workload = trial.workload](auto name, size_t set) {
              return workload.tensor(name, set);
            };
            auto rivals = cublaslt_rivals(trial.gpu, operands, recipe.a, recipe.b, recipe.fast_accum);
            if (recipe.a != LtScale::row) return rivals;
            // Per-tensor scaling does less, and is often much faster: it counts too.
            std::ranges::move(
                cublaslt_rivals(trial.gpu, operands, LtScale::tensor, LtScale::tensor, recipe.fast_accum),
                std::back_inserter(rivals));
            return rivals;
          }};
  if (with_quantize) {
    which.lead_in = [=](const Trial& trial, Lead lead) {
      return quantize_activations(trial, a_shape, recipe.preset, lead != Lead::serial);
    };
  }
  return which;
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
      const std::vector<Step> algorithms = cublaslt_rivals(trial.gpu, operands, kBlock.a, kBlock.b, false);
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
  const i64 m = experts * rows_each;
  return {
      .shape = fmt::format("{} groups of {}x{}x{}", experts, rows_each, weights.n, weights.k),
      .spec = fmt::format(
          R"({{"op": "gemm", "a": {{"dtype": "e4m3", "shape": ["M", {0}]}}, )"
          R"("b": {{"dtype": "e4m3", "shape": [{1}, {2}, {0}]}}, "a_scale": {{{3}}}, "b_scale": {{{4}}}, )"
          R"("group_sizes": {{"dtype": "i32"}}, "out": {{"dtype": "bf16"}}, "dims": {{"M": [{5}, {5}]}}}})",
          weights.k, experts, weights.n, kScaleKeys[static_cast<int>(kBlock.a)],
          kScaleKeys[static_cast<int>(kBlock.b)], m),
      .flops = 2 * static_cast<double>(m * weights.n * weights.k),
      .check = [=](const Trial& trial) { return check_product(trial, 1, m, weights); },
      .rivals = [=](const Trial& trial) { return loop_over_experts(trial, weights); }};
}

Suite grid(std::string name, const std::vector<Weights>& layers, const std::vector<i64>& tokens,
           const Recipe& recipe) {
  Suite suite{std::move(name)};
  for (const Weights weights : layers) {
    for (const i64 m : tokens) suite.cases.push_back(gemm_case(0, m, weights, recipe));
  }
  return suite;
}

const Recipe& find_recipe(const std::string& typed) {
  Words names;
  for (const Recipe& recipe : kRecipes) names.push_back(recipe.name);
  if (const auto index = find_word(typed, names)) return kRecipes[*index];
  throw InputError(fmt::format("--recipe {}: {}", typed, suggest(typed, names)));
}

}  // namespace

Case rowwise_gemm(i64 m, i64 n, i64 k) { return gemm_case(0, m, {n, k}, kRowwise); }

std::vector<Suite> gemm_suites() {
  Suite prefill = grid("rowwise-prefill", kLlama70B, {1024, 4096, 16384}, kRowwise);
  prefill.cases.push_back(gemm_case(0, 8192, {8192, 8192}, kRowwise));
  Suite bmm{"bmm"};
  for (const Weights weights : {Weights{512, 128}, {128, 512}}) {
    for (const i64 batches : {16, 128}) {
      for (const i64 m : {1, 16, 128, 1024}) bmm.cases.push_back(gemm_case(batches, m, weights, kTensor));
    }
  }
  Suite grouped{.name = "grouped", .in_all = false};
  for (const i64 rows_each : {16, 512}) {
    for (const Weights weights : {Weights{4096, 7168}, {7168, 2048}})
      grouped.cases.push_back(grouped_case(32, rows_each, weights));
  }
  return {grid("rowwise-decode", kLlama70B, {1, 16, 64, 128}, kRowwise),
          prefill,
          grid("block-decode", kDeepSeekV3, {4, 64, 128}, kBlock),
          grid("block-prefill", kDeepSeekV3, {4096}, kBlock),
          bmm,
          grouped};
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
          suite.cases.push_back(
              gemm_case(batches == 1 ? 0 : batches, m, weights, recipe, list.with_quantize));
          suite.cases.back().shape += fmt::format(" {}", recipe.name);
        }
      }
    }
  }
  return suite;
}

}  // namespace jit::tools
