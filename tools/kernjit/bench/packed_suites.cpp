#include "tools/kernjit/bench/moe_suite.hpp"
#include "tools/kernjit/bench/products.hpp"
#include "tools/kernjit/bench/suite.hpp"

// 4-bit weights. The published times are Humming's on an H100: for a layer, those of its two GEMMs alone.
namespace jit::tools {
namespace {

constexpr int kDraws = 10;  // Of each matrix or layer.

struct Matrix {
  PackingSpec packing;
  std::array<double, 5> us;
};

const Matrix kMatrices[] = {
    {{"mxfp4", kPackingVersion, {6144, 4096}}, {11.9, 12.5, 14.0, 22.5, 162}},
    {{"mxfp4", kPackingVersion, {24576, 4096}}, {25.0, 25.8, 29.0, 56.7, 706}},
    {{"int4", kPackingVersion, {6144, 4096}, 128, DType::bf16}, {12.3, 13.3, 13.4, 20.8, 179}}};
constexpr std::array<i64, 5> kRows = {1, 16, 64, 300, 4096};

constexpr std::pair<MoeModel, std::array<double, 7>> kLayers[] = {
    {kQwen, {23.9, 60, 120, 130, 150, 257, 745}}, {kDeepSeek, {22.5, 72.5, 177, 270, 296, 447, 1212}}};

Case matrix_case(const PackingSpec& packing, i64 m, double rival_us = 0) {
  Case which = gemm_case({.recipe = "rowwise-precise",
                          .m = m,
                          .n = std::get<i64>(packing.shape[0]),
                          .k = std::get<i64>(packing.shape[1]),
                          .packing = packing});
  which.shape += ' ' + packing.format;
  which.rivals = no_rivals;
  which.rival_us = rival_us;
  return which;
}

Case layer_case(MoeModel model, i64 tokens, double rival_us = 0) {
  model.layer.mxfp4 = true;
  return moe_case(model, tokens, rival_us);
}

}  // namespace

std::vector<Suite> packed_suites(std::uint64_t seed) {
  Suite gemm{.name = "gemm4", .in_all = false}, moe{.name = "moe4", .in_all = false};
  Suite between{.name = "between4", .in_all = false};
  std::mt19937_64 random(seed);
  for (const auto& [packing, us] : kMatrices) {
    for (size_t i = 0; i < us.size(); ++i) gemm.cases.push_back(matrix_case(packing, kRows[i], us[i]));
    for (int i = 0; i < kDraws; ++i)
      between.cases.push_back(matrix_case(packing, draw_rows(random, i, kDraws, 1, kRows.back())));
  }
  for (const auto& [model, us] : kLayers) {
    for (size_t i = 0; i < us.size(); ++i) moe.cases.push_back(layer_case(model, kMoeTokens[i], us[i]));
    for (int i = 0; i < kDraws; ++i)
      between.cases.push_back(layer_case(model, draw_rows(random, i, kDraws, 1, kMoeTokens.back())));
  }
  return {gemm, moe, between};
}

}  // namespace jit::tools
