#include "tools/kernjit/bench/moe_suite.hpp"

#include <fmt/format.h>

#include "tools/kernjit/bench/products.hpp"

// Mixture-of-experts layers of public models, and their routers.
namespace jit::tools {
namespace {

constexpr MoeModel kMixtral{"mixtral-8x7b", {.experts = 8, .hidden = 4096, .inner = 14336, .top_k = 2}};
constexpr MoeModel kDeepSeekLite{"deepseek-v2-lite",
                                 {.experts = 64, .hidden = 2048, .inner = 1408, .top_k = 6}};

constexpr int kDraws = 10;  // Of each model.

ReadOperand reader(const Trial& trial) {
  return [&](std::string_view name, i64 offset, i64 bytes) {
    return trial.workload.buffer(name).read(offset, bytes);
  };
}

Suite at_fixed_counts() {
  Suite suite{.name = "moe", .in_all = false};
  for (const MoeModel& model : {kQwen, kDeepSeek}) {
    for (const i64 tokens : kMoeTokens) suite.cases.push_back(moe_case(model, tokens));
  }
  return suite;
}

Suite between(std::uint64_t seed) {
  Suite suite{.name = "moe-between", .in_all = false};
  std::mt19937_64 random(seed);
  for (const MoeModel& model : {kQwen, kDeepSeek, kMixtral, kDeepSeekLite}) {
    for (int i = 0; i < kDraws; ++i)
      suite.cases.push_back(
          moe_case(model, draw_rows(random, i, kDraws, kMoeTokens.front(), kMoeTokens.back())));
  }
  return suite;
}

Suite routers() {
  const RouteSpec softmax{.logits = {DType::bf16, {"M", 128}}, .top_k = 8, .renormalize = true};
  const RouteSpec grouped{.logits = {DType::f32, {"M", 256}},
                          .top_k = 8,
                          .scoring = "sigmoid",
                          .renormalize = true,
                          .bias = TensorSpec{DType::f32},
                          .groups = 8,
                          .top_groups = 4,
                          .scale = 2.5F};
  Suite suite{.name = "route", .in_all = false};
  for (const auto& [name, router] : {std::pair{"qwen3-30b", softmax}, {"deepseek-v3", grouped}}) {
    for (const i64 tokens : {1, 32, 128}) {
      RouteSpec spec = router;
      spec.dims = {{"M", {tokens, tokens}}};
      suite.cases.push_back(
          {.shape = fmt::format("{} {}", tokens, name),
           .spec = spec,
           .check = [=](const Trial& trial) { return check_route(spec, tokens, reader(trial)); },
           .rivals = no_rivals});
    }
  }
  return suite;
}

}  // namespace

Case moe_case(const MoeModel& model, i64 tokens) {
  const MoeLayer layer = model.layer;
  return {.shape = fmt::format("{} {}", tokens, model.name),
          .spec = layer.spec(tokens),
          .flops = static_cast<double>(6 * tokens * layer.top_k * layer.hidden * layer.inner),
          .check = [=](const Trial& trial) { return check_moe(layer, tokens, reader(trial)); },
          .rivals = no_rivals,
          .line_start_us = 0};
}

std::vector<Suite> moe_suites(std::uint64_t seed) { return {at_fixed_counts(), between(seed), routers()}; }

}  // namespace jit::tools
