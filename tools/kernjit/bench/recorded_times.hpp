#pragma once

#include <string_view>

// The times of rivals that bench cannot run. A ratio against one is printed on this card alone.
namespace jit::tools {

inline constexpr std::string_view kRecordedOn = "NVIDIA H100 80GB HBM3";

struct RecordedTime {
  std::string_view rival, shape;  // As a Case names them.
  double us;
};

inline constexpr RecordedTime kRecordedTimes[] = {
    {"DeepGEMM", "4096x7168x4096", 276},
    {"DeepGEMM", "14336x4096x8192", 953},
    {"DeepGEMM", "2048x2048x16384", 193},
    {"vLLM", "1 qwen3-30b", 24.1},
    {"vLLM", "8 qwen3-30b", 97},
    {"vLLM", "32 qwen3-30b", 195},
    {"vLLM", "128 qwen3-30b", 230},
    {"vLLM", "512 qwen3-30b", 261},
    {"vLLM", "2048 qwen3-30b", 419},
    {"vLLM", "8192 qwen3-30b", 1359},
    {"vLLM", "1 deepseek-v3 tp8", 37.8},
    {"vLLM", "8 deepseek-v3 tp8", 122},
    {"vLLM", "32 deepseek-v3 tp8", 353},
    {"vLLM", "128 deepseek-v3 tp8", 497},
    {"vLLM", "512 deepseek-v3 tp8", 567},
    {"vLLM", "2048 deepseek-v3 tp8", 875},
    {"vLLM", "8192 deepseek-v3 tp8", 2159},
};

}  // namespace jit::tools
