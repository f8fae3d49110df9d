#pragma once

#include "tools/kernjit/bench/moe_check.hpp"
#include "tools/kernjit/bench/suite.hpp"

// What the suites of FP8 and of 4-bit experts share.
namespace jit::tools {

struct MoeModel {
  std::string_view name;
  MoeLayer layer;
};

inline constexpr MoeModel kQwen{"qwen3-30b", {.experts = 128, .hidden = 2048, .inner = 768, .top_k = 8}};
inline constexpr MoeModel kDeepSeek{"deepseek-v3 tp8",
                                    {.experts = 256, .hidden = 7168, .inner = 256, .top_k = 8}};
inline constexpr std::array<i64, 7> kMoeTokens = {1, 8, 32, 128, 512, 2048, 8192};

Case moe_case(const MoeModel& model, i64 tokens);

}  // namespace jit::tools
