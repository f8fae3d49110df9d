#pragma once

#include <string_view>

// The times of rivals that bench cannot run. A ratio against one is printed on this card alone.
namespace jit::tools {

inline constexpr std::string_view kRecordedOn = "NVIDIA H100 80GB HBM3";

struct RecordedTime {
  std::string_view rival, shape;  // As a Case names them.
  double us;
};

// Humming is 0.1.20, and of a layer it has the two GEMMs alone.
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
    {"Humming", "1 qwen3-30b", 23.9},
    {"Humming", "8 qwen3-30b", 60},
    {"Humming", "32 qwen3-30b", 120},
    {"Humming", "128 qwen3-30b", 130},
    {"Humming", "512 qwen3-30b", 150},
    {"Humming", "2048 qwen3-30b", 257},
    {"Humming", "8192 qwen3-30b", 745},
    {"Humming", "1 deepseek-v3 tp8", 22.5},
    {"Humming", "8 deepseek-v3 tp8", 72.5},
    {"Humming", "32 deepseek-v3 tp8", 177},
    {"Humming", "128 deepseek-v3 tp8", 270},
    {"Humming", "512 deepseek-v3 tp8", 296},
    {"Humming", "2048 deepseek-v3 tp8", 447},
    {"Humming", "8192 deepseek-v3 tp8", 1212},
    {"Humming", "1x6144x4096 mxfp4", 11.9},
    {"Humming", "16x6144x4096 mxfp4", 12.5},
    {"Humming", "64x6144x4096 mxfp4", 14.0},
    {"Humming", "300x6144x4096 mxfp4", 22.5},
    {"Humming", "4096x6144x4096 mxfp4", 162},
    {"Humming", "1x24576x4096 mxfp4", 25.0},
    {"Humming", "16x24576x4096 mxfp4", 25.8},
    {"Humming", "64x24576x4096 mxfp4", 29.0},
    {"Humming", "300x24576x4096 mxfp4", 56.7},
    {"Humming", "4096x24576x4096 mxfp4", 706},
    {"Humming", "1x6144x4096 int4", 12.3},
    {"Humming", "16x6144x4096 int4", 13.3},
    {"Humming", "64x6144x4096 int4", 13.4},
    {"Humming", "300x6144x4096 int4", 20.8},
    {"Humming", "4096x6144x4096 int4", 179},
};

}  // namespace jit::tools
