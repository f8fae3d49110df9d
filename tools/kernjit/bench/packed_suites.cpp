#include <fmt/format.h>

#include "tools/kernjit/bench/moe_suite.hpp"
#include "tools/kernjit/bench/products.hpp"
#include "tools/kernjit/bench/suite.hpp"

// 4-bit weights by FP8 tokens. The rival is the same work with FP8 weights.
namespace jit::tools {
namespace {

constexpr int kDraws = 10;  // Of each matrix or layer.

struct Matrix {
  const char* format;
  i64 n, k;
};

constexpr Matrix kMatrices[] = {{"mxfp4", 6144, 4096}, {"mxfp4", 24576, 4096}, {"int4", 6144, 4096}};
constexpr std::array<i64, 5> kRows = {1, 16, 64, 300, 4096};

Case matrix_case(const Matrix& matrix, i64 m) {
  Product product{.recipe = "rowwise-precise", .m = m, .n = matrix.n, .k = matrix.k};
  const Spec in_fp8 = product.spec();
  product.format = matrix.format;
  Case which = gemm_case(product);
  which.shape += fmt::format(" {}", matrix.format);
  which.rivals = own_kernel(in_fp8);
  return which;
}

Case layer_case(MoeModel model, i64 tokens) {
  const Spec in_fp8 = model.layer.spec(tokens);
  model.layer.mxfp4 = true;
  Case which = moe_case(model, tokens);
  which.group = tokens < 2048 ? "under 2048 tokens" : "from 2048 tokens";
  which.rivals = own_kernel(in_fp8);
  return which;
}

}  // namespace

std::vector<Suite> packed_suites(std::uint64_t seed) {
  Suite gemm{.name = "gemm4", .in_all = false};
  Suite moe{.name = "moe4", .in_all = false};
  Suite between{.name = "between4", .in_all = false};
  std::mt19937_64 random(seed);
  for (const Matrix& matrix : kMatrices) {
    for (const i64 m : kRows) gemm.cases.push_back(matrix_case(matrix, m));
    for (int i = 0; i < kDraws; ++i)
      between.cases.push_back(matrix_case(matrix, draw_rows(random, i, kDraws, 1, kRows.back())));
  }
  for (const MoeModel& model : {kQwen, kDeepSeek}) {
    for (const i64 tokens : kMoeTokens) moe.cases.push_back(layer_case(model, tokens));
    for (int i = 0; i < kDraws; ++i)
      between.cases.push_back(layer_case(model, draw_rows(random, i, kDraws, 1, kMoeTokens.back())));
  }
  return {gemm, moe, between};
}

}  // namespace jit::tools
