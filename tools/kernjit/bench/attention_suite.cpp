#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include <fmt/format.h>

#include "tools/kernjit/bench/attention_check.hpp"
#include "tools/kernjit/bench/suite.hpp"

namespace jit::tools {
namespace {

constexpr i64 kPage = 16;
constexpr double kLineStartUs = 5;
constexpr size_t kDrawnRows = 20;
constexpr i64 kMostDrawnElements = i64{1} << 31;  // Of both caches.

struct Heads {
  i64 q = 32, kv = 8, channels = 128;
  i64 latent = 0;  // The channels of K that are the values, if there is no V.

  i64 cached_per_token() const { return kv * channels * (latent == 0 ? 2 : 1); }
};

struct Batch {
  std::vector<i64> lengths;
  Heads heads = {};
  i64 queries = 1;  // Of each sequence.

  i64 tokens() const { return std::reduce(lengths.begin(), lengths.end()); }
};

std::vector<i64> times(size_t count, i64 length) { return std::vector<i64>(count, length); }

i64 blocks_of(const Batch& batch) {
  i64 blocks = 0;
  for (const i64 length : batch.lengths) blocks += ceil_div(length, kPage);
  return blocks;
}

Spec spec_of(const Batch& batch, DType dtype) {
  const Heads& heads = batch.heads;
  const KvCacheSpec cache{.dtype = dtype, .shape = {"blocks", kPage, heads.kv, heads.channels}};
  const auto only = [](i64 value) { return DimSpec{value, value}; };
  AttentionSpec spec{.q = {DType::bf16, {"T", heads.q, heads.channels}},
                     .k_cache = cache,
                     .block_table = {.shape = {"sequences", "columns"}},
                     .dims = {{"T", only(std::ssize(batch.lengths) * batch.queries)},
                              {"blocks", only(blocks_of(batch))},
                              {"sequences", only(std::ssize(batch.lengths))},
                              {"columns", only(ceil_div(std::ranges::max(batch.lengths), kPage))}}};
  if (heads.latent == 0) spec.v_cache = cache;
  if (heads.latent != 0) spec.v_channels = heads.latent;
  if (batch.queries != 1) spec.q_starts.emplace();
  return spec;
}

// Each block of the cache is some sequence's, in no order.
void deal_pages(const Batch& batch, Workload& workload) {
  std::vector<i64> blocks(blocks_of(batch));
  std::iota(blocks.begin(), blocks.end(), 0);
  std::ranges::shuffle(blocks, std::mt19937());
  const i64 columns = workload.tensor("block_table").shape[1];
  std::vector<i64> table(batch.lengths.size() * columns);
  for (i64 sequence = 0, dealt = 0; const i64 length : batch.lengths) {
    std::copy_n(&blocks[dealt], ceil_div(length, kPage), &table[sequence++ * columns]);
    dealt += ceil_div(length, kPage);
  }
  workload.set_indices("block_table", table);
  workload.set_indices("seq_lens", batch.lengths);
}

std::string shape_of(const Batch& batch, DType dtype) {
  const auto [shortest, longest] = std::ranges::minmax(batch.lengths);
  return fmt::format("{} {}x{}{}{} {}/{}x{}", name_of(dtype), batch.lengths.size(),
                     shortest == longest ? "" : fmt::format("{}..", shortest), longest,
                     batch.queries == 1 ? "" : fmt::format(" q{}", batch.queries), batch.heads.q,
                     batch.heads.kv, batch.heads.channels);
}

Case case_of(const Batch& batch, DType dtype) {
  return {.shape = shape_of(batch, dtype),
          .spec = spec_of(batch, dtype),
          .bytes = batch.tokens() * batch.heads.cached_per_token() * size_of(dtype),
          .prepare = [=](const Trial& trial) { deal_pages(batch, trial.workload); },
          .check = [](const Trial& trial) { return check_attention(trial.workload); },
          .rivals = no_rivals};
}

// Against "the line": a launch's fixed cost, and then the cache at the speed of a copy.
Case memory_bound(const Batch& batch, DType dtype, std::string_view group) {
  Case result = case_of(batch, dtype);
  result.line_start_us = kLineStartUs;
  result.group = fmt::format("{} {}", name_of(dtype), group);
  return result;
}

// It counts the products with the keys that a causal query sees.
Case compute_bound(const Batch& batch, DType dtype) {
  const Heads& heads = batch.heads;
  const i64 hidden = std::ssize(batch.lengths) * batch.queries * (batch.queries - 1) / 2;
  Case result = case_of(batch, dtype);
  result.flops =
      2 * static_cast<double>((batch.tokens() * batch.queries - hidden) * heads.q *
                              (heads.channels + (heads.latent == 0 ? heads.channels : heads.latent)));
  return result;
}

std::vector<Batch> fixed_batches() {
  std::vector<i64> uneven = times(64, 512);
  uneven[0] = 32768;
  return {{times(1, 1024)},
          {times(1, 8192)},
          {times(1, 65536)},
          {times(16, 1024)},
          {times(16, 8192)},
          {times(64, 4096)},
          {times(256, 1024)},
          {uneven},
          {times(64, 4096), {8, 1}},
          {times(16, 8192), {}, 4},
          {times(64, 4096), {64, 8, 64}}};
}

std::vector<Batch> drawn_batches(std::uint64_t seed) {
  constexpr Heads kModels[] = {
      {32, 8},       // Llama 3 8B, Mistral 7B, Qwen3-8B
      {64, 8},       // Llama 3 70B, Qwen3-32B
      {128, 8},      // Llama 3 405B
      {40, 8},       // Llama 4, Qwen3-14B
      {28, 4},       // Qwen2.5-7B
      {32, 4},       // Qwen3-30B-A3B
      {64, 4},       // Qwen3-235B-A22B
      {96, 8},       // GLM-4.5
      {48, 8},       // MiniMax-M2
      {32, 16},      // Gemma 3 27B
      {16, 8, 256},  // Gemma 3 12B
      {64, 8, 64},   // gpt-oss
  };
  std::mt19937_64 random(seed);
  const auto log_uniform = [&](i64 low, i64 high) {
    return std::llround(std::exp(std::uniform_real_distribution(std::log(low), std::log(high))(random)));
  };
  std::vector<Batch> batches;
  while (batches.size() < kDrawnRows) {
    const Heads model = kModels[random() % std::size(kModels)];
    const i64 ranks = i64{1} << random() % 4;
    const i64 sequences = log_uniform(1, 256);
    const i64 longest = log_uniform(512, 131072);
    Batch batch{{longest}, {model.q / ranks, std::max<i64>(model.kv / ranks, 1), model.channels}};
    while (std::ssize(batch.lengths) < sequences) batch.lengths.push_back(log_uniform(longest / 32, longest));
    std::ranges::shuffle(batch.lengths, random);
    if (model.q % ranks == 0 && batch.tokens() * batch.heads.cached_per_token() <= kMostDrawnElements)
      batches.push_back(batch);
  }
  return batches;
}

}  // namespace

std::vector<Suite> attention_suites(std::uint64_t seed) {
  Suite suite{.name = "attention", .in_all = false};
  for (const DType dtype : {DType::e4m3, DType::bf16}) {
    for (const Batch& batch : fixed_batches()) suite.cases.push_back(memory_bound(batch, dtype, "fixed"));
    for (const Batch& batch : drawn_batches(seed)) suite.cases.push_back(memory_bound(batch, dtype, "drawn"));
    suite.cases.push_back(memory_bound({times(64, 4096), {16, 1, 576, 512}}, dtype, "latent"));
    suite.cases.push_back(compute_bound({times(64, 4096), {128, 1, 576, 512}}, dtype));
    for (const i64 tokens : {4096, 16384})
      suite.cases.push_back(compute_bound({{tokens}, {}, tokens}, dtype));
  }
  return {suite};
}

}  // namespace jit::tools
