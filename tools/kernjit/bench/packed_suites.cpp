#include <fmt/format.h>

#include "tools/kernjit/bench/moe_suite.hpp"
#include "tools/kernjit/bench/products.hpp"
#include "tools/kernjit/bench/suite.hpp"

// 4-bit weights by FP8 tokens.
namespace jit::tools {
namespace {

constexpr int kDraws = 10;  // Of each matrix or layer.

struct Matrix {
  const char* format;
  i64 n, k;
};

constexpr Matrix kMatrices[] = {{"mxfp4", 6144, 4096}, {"mxfp4", 24576, 4096}, {"int4", 6144, 4096}};
constexpr std::array<i64, 5> kRows = {1, 16, 64, 300, 4096};

Case matrix_case(const Matrix& matrix, i64 m, const char* recipe = "rowwise-precise") {
  Case which = gemm_case({.recipe = recipe, .m = m, .n = matrix.n, .k = matrix.k, .format = matrix.format});
  which.shape += fmt::format(" {}", matrix.format);
  which.rivals = no_rivals;
  return which;
}

Case layer_case(MoeModel model, i64 tokens) {
  model.layer.mxfp4 = true;
  return moe_case(model, tokens);
}

Case against_fp8(const MoeModel& model, i64 tokens) {
  Case which = layer_case(model, tokens);
  which.shape += model.layer.fast_rows ? " fast" : "";
  which.group = fmt::format("{}, {} 2048 tokens", model.layer.fast_rows ? "fast_accum" : "blocks",
                            tokens < 2048 ? "under" : "from");
  which.rivals = own_kernel(model.layer.spec(tokens));
  return which;
}

Suite layers_against_fp8() {
  Suite suite{.name = "moe4-fp8", .in_all = false};
  for (const bool fast_rows : {false, true}) {
    for (const i64 tokens : kMoeTokens) {
      for (MoeModel model : {kQwen, kDeepSeek}) {
        model.layer.fast_rows = fast_rows;
        suite.cases.push_back(against_fp8(model, tokens));
      }
    }
  }
  return suite;
}

}  // namespace

std::vector<Suite> packed_suites(std::uint64_t seed) {
  Suite gemm{.name = "gemm4", .in_all = false, .recorded_rival = "Humming"};
  Suite fast{.name = "gemm4-fast", .in_all = false, .recorded_rival = "Humming"};
  Suite moe{.name = "moe4", .in_all = false, .recorded_rival = "Humming"};
  Suite between{.name = "between4", .in_all = false};
  std::mt19937_64 random(seed);
  for (const Matrix& matrix : kMatrices) {
    for (const i64 m : kRows) {
      gemm.cases.push_back(matrix_case(matrix, m));
      if (matrix.format == std::string_view("mxfp4")) fast.cases.push_back(matrix_case(matrix, m, "rowwise"));
    }
    for (int i = 0; i < kDraws; ++i)
      between.cases.push_back(matrix_case(matrix, draw_rows(random, i, kDraws, 1, kRows.back())));
  }
  for (const MoeModel& model : {kQwen, kDeepSeek}) {
    for (const i64 tokens : kMoeTokens) moe.cases.push_back(layer_case(model, tokens));
    for (int i = 0; i < kDraws; ++i)
      between.cases.push_back(layer_case(model, draw_rows(random, i, kDraws, 1, kMoeTokens.back())));
  }
  return {gemm, fast, moe, layers_against_fp8(), between};
}

}  // namespace jit::tools
