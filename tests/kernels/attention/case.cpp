#include "tests/kernels/attention/case.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include <fmt/format.h>

#include "compiler/spec/extent.hpp"

namespace jit::test {
namespace {

using enum DType;
using Case = AttentionCase;
using tools::HostTensors;

constexpr int kSpareBlocks = 3, kSpareColumns = 2;

int page_of(const Case& c) { return std::max(c.page, 1); }

bool names(const Case& c, std::string_view input) {
  return (c.score.text + c.mask.text).find(input) != std::string::npos;
}

// Draws from a pool of encoded values, since encoding each of a long context's would take seconds.
HostTensor normal_tensor(DType dtype, const Extents& shape, double mean, double deviation, unsigned seed) {
  constexpr int kPool = 4096;
  std::vector<double> values = values_of(random_tensor(f32, {kPool}, seed));
  for (double& value : values) value = mean + deviation * value;
  const std::string pool = tensor_of(dtype, {kPool}, values).bytes;
  const size_t size = size_of(dtype);
  HostTensor tensor = poisoned(dtype, shape);
  std::mt19937 random(seed);
  for (size_t at = 0; at < tensor.bytes.size(); at += size) {
    const size_t from = random() % kPool * size;
    tensor.bytes[at] = pool[from];
    tensor.bytes[at + size - 1] = pool[from + size - 1];
  }
  return tensor;
}

// The pages are shuffled. Returns, for each slot, whether a query may read it.
std::vector<bool> add_table(const Case& c, HostTensors& inputs) {
  const DimValues dims = c.dims();
  const std::int64_t page = page_of(c), columns = dims.at("columns");
  std::vector<double> free(dims.at("blocks"));
  std::iota(free.begin(), free.end(), 0);
  std::ranges::shuffle(free, std::mt19937(1));
  const double unused[] = {free[0], -1, c.index_dtype == i32 ? 0x1p31 - 1 : 0x1p40, 1.0 * dims.at("blocks")};

  std::vector<bool> readable(free.size() * page);
  std::vector<double> table, lengths, starts = {1.0 * c.rows_before};
  for (const auto [rows, length] : c.sequences) {
    const int first_seen = c.window == 0 ? 0 : length - rows - c.window + 1;
    for (std::int64_t column = 0; column < columns; ++column) {
      const std::int64_t tokens = std::min(length - column * page, page);
      table.push_back(tokens > 0 ? free.back() : unused[table.size() % 4]);
      if (tokens <= 0) continue;
      free.pop_back();
      const auto first = readable.begin() + static_cast<std::int64_t>(table.back()) * page;
      std::fill_n(first, tokens, (column + 1) * page > first_seen);
    }
    lengths.push_back(length);
    starts.push_back(starts.back() + rows);
  }
  inputs["block_table"] = tensor_of(c.index_dtype, {std::ssize(lengths), columns}, table);
  inputs["seq_lens"] = tensor_of(c.index_dtype, {std::ssize(lengths)}, lengths);
  if (c.has_starts) inputs["q_starts"] = tensor_of(c.index_dtype, {std::ssize(starts)}, starts);
  return readable;
}

// Near `usual`, all different, and no powers of two.
HostTensor scales_of(const KvCase& cache, const std::string& part, double usual) {
  const std::string per = cache.scale_per_of(part);
  Extents shape = {per == "tensor" ? 1 : cache.heads};
  if (per == "token_head" && cache.block_size != 0) shape.insert(shape.begin(), cache.block_size);
  if (per == "token_head") shape.insert(shape.begin(), cache.cache_shape(part)[0]);
  std::mt19937 random(part[0]);
  std::vector<double> scales(count_of(shape));
  for (double& scale : scales) scale = usual * std::uniform_real_distribution(0.6, 1.4)(random);
  return tensor_of(f32, shape, scales);
}

void add_cache(const Case& c, const std::string& part, const std::vector<bool>& readable,
               HostTensors& inputs) {
  const KvCase cache = c.cache();
  const bool fp8 = size_of(c.cache_dtype) == 1;
  const double unit = !fp8 ? 1 : part == "k" ? 40 : 30;
  HostTensor& codes = inputs[part + "_cache"] =
      normal_tensor(c.cache_dtype, cache.cache_shape(part), part == "v" || c.latent ? c.v_mean * unit : 0,
                    (part == "k" ? c.k_deviation : 1) * unit, part[0]);
  if (fp8) inputs[part + "_scale"] = scales_of(cache, part, 1 / unit);

  const auto spoil = [](HostTensor& tensor, std::int64_t index) {
    std::fill_n(&tensor.bytes[index * size_of(tensor.dtype)], size_of(tensor.dtype), '\xff');
  };
  for (std::int64_t slot = 0; c.poison && slot < std::ssize(readable); ++slot) {
    for (int head = 0; !readable[slot] && head < c.kv_heads; ++head) {
      for (int i = 0; i < cache.channels_of(part); ++i) spoil(codes, cache.cache_index(part, slot, head, i));
      if (fp8 && cache.scale_per_of(part) == "token_head")
        spoil(inputs[part + "_scale"], cache.scale_index(part, slot, head));
    }
  }
}

}  // namespace

int Case::rows() const {
  int total = rows_before + rows_after;
  for (const Sequence& sequence : sequences) total += sequence.rows;
  return total;
}

DimValues Case::dims() const {
  std::int64_t blocks = kSpareBlocks, columns = 0;
  for (const Sequence& sequence : sequences) {
    blocks += ceil_div(sequence.length, page_of(*this));
    columns = std::max(columns, ceil_div(sequence.length, page_of(*this)));
  }
  return {{"T", rows()},
          {"blocks", blocks},
          {"sequences", sequences.size()},
          {"columns", columns + kSpareColumns}};
}

KvCase Case::cache() const {
  return {.tokens = static_cast<int>(dims().at("blocks") - kSpareBlocks) * page_of(*this),
          .heads = kv_heads,
          .channels = channels,
          .v_channels = latent ? 0 : v_channels,
          .scattered = scattered,
          .cache_dtype = cache_dtype,
          .block_size = page,
          .layout = scattered || page == 0 ? "" : layout,
          .shuffle = shuffle,
          .scale_per = scale_per,
          .v_scale_per = v_scale_per};
}

std::string Case::spec(const std::string& more) const {
  const auto layout_keys = [&](int size) {
    const int pitch = 3 * size + 2;
    return !scattered ? ""
                      : fmt::format(R"(, "strides": [{}, {}, 3], "align": 2)", heads() * pitch + 1, pitch);
  };
  std::string json = fmt::format(
      R"({{"op": "attention", "q": {{"dtype": "{0}", "shape": ["T", {1}, {2}]{3}}}, {4}, "causal": {5}, )"
      R"("block_table": {{"dtype": "{6}", "shape": ["sequences", "columns"]}}, "return_lse": {7}, "batch_invariant": {8})",
      name_of(dtype), heads(), channels, layout_keys(channels), cache().cache_keys(), causal,
      name_of(index_dtype), lse, batch_invariant);
  const auto add = [&](std::string_view key, const auto& value) {
    json += fmt::format(R"(, "{}": {})", key, value);
  };
  if (scattered) add("out", '{' + layout_keys(v_channels).substr(2) + '}');
  if (has_starts) add("q_starts", "{}");
  if (latent) add("v_channels", v_channels);
  if (softmax_scale) add("softmax_scale", *softmax_scale);
  if (window != 0) add("window", window);
  if (sinks) add("sinks", "{}");
  if (!score.text.empty()) add("score", '"' + score.text + '"');
  if (!mask.text.empty()) add("mask", '"' + mask.text + '"');
  std::string given;
  if (names(*this, "slope")) given += fmt::format(R"(, "slope": {{"dtype": "f32", "shape": [{}]}})", heads());
  if (names(*this, "reach"))
    given += fmt::format(R"(, "reach": {{"dtype": "f16", "shape": ["T", {}]}})", heads());
  if (!given.empty()) add("inputs", '{' + given.substr(2) + '}');
  return json + more + '}';
}

HostTensors Case::inputs() const {
  HostTensors tensors = {{"q", normal_tensor(dtype, {rows(), heads(), channels}, 0, q_deviation, 1)},
                         {"out", poisoned(dtype, {rows(), heads(), v_channels})}};
  if (lse) tensors["lse"] = poisoned(f32, {rows(), heads()});
  const std::vector<bool> readable = add_table(*this, tensors);
  for (const std::string& part : cache().cached_parts()) add_cache(*this, part, readable, tensors);

  std::vector<double> sink_logits, slopes, reaches;
  for (int head = 0; head < heads(); ++head) {
    sink_logits.push_back(6 - 1.25 * (head % 7));  // The first outweighs a few hundred keys.
    slopes.push_back(std::exp2(-8.0 * (head + 1) / heads()));
  }
  for (int i = 0; i < rows() * heads(); ++i) reaches.push_back(i * 37 % 101);
  if (sinks) tensors["sinks"] = tensor_of(f32, {heads()}, sink_logits);
  if (names(*this, "slope")) tensors["slope"] = tensor_of(f32, {heads()}, slopes);
  if (names(*this, "reach")) tensors["reach"] = tensor_of(f16, {rows(), heads()}, reaches);
  return tensors;
}

const Case::Formula kSoftCap = {"5 * tanh(s / 5)", [](auto& v) { return 5 * std::tanh(v.s / 5); }};
const Case::Formula kAlibi = {"s + slope * (kv_pos - q_pos)",
                              [](auto& v) { return v.s + v.slope * (v.kv_pos - v.q_pos); }};
// 41 times its reciprocal is under 1 in float32.
const Case::Formula kChunks = {"floor(q_pos / 41) == floor(kv_pos / 41)",
                               [](auto& v) { return std::floor(v.q_pos / 41) == std::floor(v.kv_pos / 41); }};
const Case::Formula kStripes = {"kv_pos - 3 * floor(kv_pos / 3)",
                                [](auto& v) { return std::fmod(v.kv_pos, 3); }};
// A window for each row and head, of which some are empty.
const Case::Formula kReach = {"abs(q_pos - kv_pos) < reach",
                              [](auto& v) { return std::abs(v.q_pos - v.kv_pos) < v.reach; }};

}  // namespace jit::test
