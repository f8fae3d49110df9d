#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>

#include <fmt/format.h>

#include "tools/kernjit/bench/suite.hpp"

namespace jit::tools {
namespace {

constexpr i64 kQueryHeads = 32;
constexpr i64 kHeads = 8;
constexpr i64 kChannels = 128;
constexpr i64 kBlockSize = 16;
constexpr i64 kCheckedTokens = 256;
constexpr float kEps = 1e-6F;

struct Setup {
  i64 tokens = 16384;
  std::string layout = "kv_first";
  bool store_only = false;
  bool shuffle = false;
  bool consecutive = false;
};

KvCacheSpec cache_of(const Setup& setup, const std::vector<Size>& shuffled) {
  const std::vector<Size> plain = {"blocks", kBlockSize, kHeads, kChannels};
  return {.dtype = DType::e4m3, .shape = setup.shuffle ? shuffled : plain, .layout = setup.layout};
}

KvCacheSpec k_cache(const Setup& setup) {
  return cache_of(setup, {"blocks", kHeads, kChannels / 16, kBlockSize, 16});
}
KvCacheSpec v_cache(const Setup& setup) {
  return cache_of(setup, {"blocks", kHeads, kBlockSize / 16, kChannels, 16});
}

TensorSpec heads_of(i64 heads) { return {DType::bf16, {"M", heads, kChannels}}; }

// The cache and the table are no larger than the tokens need, so that the rotation of sets defeats L2.
Spec write_spec(const Setup& setup) {
  const i64 blocks = setup.tokens / kBlockSize;
  KvWriteSpec spec{.k = heads_of(kHeads),
                   .v = heads_of(kHeads),
                   .k_cache = k_cache(setup),
                   .v_cache = v_cache(setup),
                   .shuffle = setup.shuffle,
                   .dims = {{"M", {setup.tokens, setup.tokens}}, {"blocks", {blocks, blocks}}}};
  if (setup.store_only) return spec;
  spec.q = heads_of(kQueryHeads);
  spec.norm = NormSpec{.eps = kEps};
  spec.rope = RopeSpec{.style = "neox"};
  spec.cos_sin = TensorSpec{DType::bf16, {setup.tokens, kChannels}};
  return spec;
}

// One row of a dense bf16 tensor.
std::vector<double> read_row(const Buffer& buffer, i64 row, i64 width) {
  const std::string bytes = buffer.read(2 * row * width, 2 * width);
  std::vector<double> values(width);
  for (i64 i = 0; i < width; ++i) {
    std::uint16_t bits = 0;
    std::memcpy(&bits, &bytes[2 * i], 2);
    values[i] = std::bit_cast<float>(std::uint32_t{bits} << 16);
  }
  return values;
}

void norm_and_rope(std::span<double> head, const std::vector<double>& weight,
                   const std::vector<double>& angles) {
  const double rms =
      std::sqrt(std::inner_product(head.begin(), head.end(), head.begin(), 0.0) / kChannels + kEps);
  for (i64 a = 0, b = kChannels / 2; b < kChannels; ++a, ++b) {
    const double first = head[a] / rms * weight[a];
    const double second = head[b] / rms * weight[b];
    head[a] = first * angles[a] - second * angles[b];
    head[b] = second * angles[a] + first * angles[b];
  }
}

// Holds `got`, which is what became of q, k or v, to the formula on tokens from first to last.
double check_part(const Trial& trial, const std::string& name, const Buffer& got) {
  const Workload& workload = trial.workload;
  const i64 tokens = workload.tensor(name).shape[0];
  const i64 width = workload.tensor(name).shape[1] * kChannels;
  const bool transformed = workload.has(name + "_weight");
  const std::vector<i64> positions = transformed ? workload.indices("positions") : std::vector<i64>();
  double limit = INFINITY;
  if (name != "q") {
    float scale = 0;
    std::memcpy(&scale, workload.buffer(name + "_scale").read(0, sizeof scale).data(), sizeof scale);
    limit = 448 * scale;
  }

  double errors = 0;
  double squares = 0;
  const i64 checked = std::min(tokens, kCheckedTokens);
  for (i64 i = 0; i < checked; ++i) {
    const i64 token = i * (tokens - 1) / (checked - 1);
    std::vector<double> want = read_row(workload.buffer(name), token, width);
    if (transformed) {
      const auto weight = read_row(workload.buffer(name + "_weight"), 0, kChannels);
      const auto angles = read_row(workload.buffer("cos_sin"), positions[token], kChannels);
      for (i64 at = 0; at < width; at += kChannels)
        norm_and_rope(std::span(want).subspan(at, kChannels), weight, angles);
    }
    const std::vector<double> found = read_row(got, token, width);
    for (i64 c = 0; c < width; ++c) {
      // Half a step of bf16 for q; for a cache, half a step of e4m3 between two such roundings.
      const double wanted = std::clamp(want[c], -limit, limit);
      const double error = std::abs(found[c] - wanted);
      if (std::isnan(error) || error > std::abs(wanted) * (name == "q" ? 0x1p-8 : 0x1p-4 + 0x1p-7) + 1e-4) {
        throw Error(fmt::format("wrong output: {} has {} for {} at token {}", name, found[c], wanted, token));
      }
      errors += error * error;
      squares += wanted * wanted;
    }
  }
  return std::sqrt(errors / squares);
}

// The caches are read back with kv_gather. The tests hold both ops to independent addresses.
double check(const Trial& trial, const Setup& setup) {
  const Kernel gather = trial.runtime.get_kernel(KvGatherSpec{
      .k_cache = k_cache(setup), .v_cache = v_cache(setup), .shuffle = setup.shuffle, .k = heads_of(kHeads)});
  const Sizes shape = trial.workload.tensor("k").shape;
  const Buffer k(2 * setup.tokens * kHeads * kChannels, true);
  const Buffer v(k.size(), true);
  std::vector<Argument> arguments = {{"k", {k.data(), DType::bf16, shape}},
                                     {"v", {v.data(), DType::bf16, shape}}};
  for (const char* name : {"k_cache", "v_cache", "k_scale", "v_scale", "slots"})
    arguments.push_back({name, trial.workload.tensor(name)});
  gather.launch(arguments, trial.gpu.stream());
  return std::max({check_part(trial, "k", k), check_part(trial, "v", v),
                   setup.store_only ? 0 : check_part(trial, "q", trial.workload.buffer("q_out"))});
}

Case kv_case(const Setup& setup) {
  const i64 bytes_per_token =
      kChannels * (2 * kHeads * (2 + 1) + (setup.store_only ? 0 : kQueryHeads * (2 + 2)));
  return {.shape = fmt::format("{} {}{}{}", setup.tokens, setup.layout, setup.shuffle ? " shuffled" : "",
                               setup.store_only ? " store-only" : ""),
          .spec = write_spec(setup),
          .bytes = setup.tokens * bytes_per_token,
          .prepare =
              [=](const Trial& trial) {
                if (!setup.consecutive) return;
                std::vector<i64> slots(setup.tokens);
                std::iota(slots.begin(), slots.end(), 0);
                trial.workload.set_indices("slots", slots);
              },
          .check = [=](const Trial& trial) { return check(trial, setup); }};
}

}  // namespace

std::vector<Suite> kv_suites() {
  Suite large{"kv"};
  Suite small{.name = "kv-small", .in_all = false};
  Suite shuffled{.name = "kv-shuffle", .in_all = false};
  for (const char* layout : {"kv_first", "blocks_first", "packed", "hnd"})
    large.cases.push_back(kv_case({.layout = layout}));
  for (const i64 tokens : {16, 256}) small.cases.push_back(kv_case({.tokens = tokens}));
  for (const i64 tokens : {16, 256, 16384})
    small.cases.push_back(kv_case({.tokens = tokens, .store_only = true}));
  for (const bool store_only : {false, true}) {
    for (const bool shuffle : {false, true})
      shuffled.cases.push_back(kv_case({.store_only = store_only, .shuffle = shuffle, .consecutive = true}));
  }
  return {large, small, shuffled};
}

}  // namespace jit::tools
