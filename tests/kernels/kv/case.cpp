#include "tests/kernels/kv/case.hpp"

#include <algorithm>
#include <numeric>
#include <random>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace jit::test {
namespace {

using enum DType;

// The keys of an operand whose first extent is `name`. Its rows have gaps, as views of a projection do.
std::string operand_keys(DType dtype, const char* name, const Extents& shape, bool scattered) {
  Extents strides(shape.size());
  std::int64_t stride = scattered ? 3 : 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride = scattered ? (stride * shape[axis] + 2) | 1 : stride * shape[axis] + (axis == 1 ? 32 : 0);
  }
  return fmt::format(R"("dtype": "{}", "shape": ["{}", {}], "strides": [{}], "align": {})", name_of(dtype),
                     name, fmt::join(shape.begin() + 1, shape.end(), ", "), fmt::join(strides, ", "),
                     scattered ? size_of(dtype) : 16);
}

std::vector<double> slots_for(const KvCase& c, std::mt19937& random) {
  std::vector<double> slots(c.capacity());
  std::iota(slots.begin(), slots.end(), 0);
  if (c.consecutive) {
    std::ranges::rotate(slots, slots.begin() + 3);
  } else {
    std::ranges::shuffle(slots, random);
  }
  slots.resize(c.tokens);
  const double padding[] = {-1, static_cast<double>(c.capacity()), static_cast<double>(c.padding_slot),
                            c.index_dtype == i64 ? 0x1p32 : -0x1p31};
  for (int i = 0; i < 4 && 5 * i + 2 < c.tokens; ++i) slots[5 * i + 2] = padding[i];
  return slots;
}

}  // namespace

std::int64_t KvCase::capacity() const {
  const std::int64_t size = std::max(block_size, 1);
  return (tokens / size + 3) * size;
}

bool KvCase::is_live(double slot) const {
  return slot >= 0 && slot < static_cast<double>(capacity()) && slot != padding_slot;
}

std::vector<std::string> KvCase::cached_parts() const {
  return v_channels == 0 ? std::vector<std::string>{"k"} : std::vector<std::string>{"k", "v"};
}

Extents KvCase::cache_shape(const std::string& part) const {
  const int size = channels_of(part);
  const int x = 16 / size_of(cache_dtype);
  if (block_size == 0) return {capacity(), heads, size};
  const std::int64_t blocks = capacity() / block_size;
  if (!shuffle) return {blocks, block_size, heads, size};
  return part == "k" ? Extents{blocks, heads, size / x, block_size, x}
                     : Extents{blocks, heads, block_size / x, size, x};
}

std::int64_t KvCase::cache_index(const std::string& part, std::int64_t slot, int head, int channel) const {
  const std::int64_t size = channels_of(part);
  if (!shuffle) return (slot * heads + head) * size + channel;
  const std::int64_t x = 16 / size_of(cache_dtype);
  const std::int64_t token = slot % block_size;
  return (slot / block_size * heads + head) * size * block_size +
         (part == "k" ? (channel / x * block_size + token) * x + channel % x
                      : (token / x * size + channel) * x + token % x);
}

std::int64_t KvCase::scale_index(const std::string& part, std::int64_t slot, int head) const {
  if (scale_per_of(part) == "tensor") return 0;
  return scale_per_of(part) == "head" ? head : slot * heads + head;
}

std::string KvCase::cache_keys() const {
  std::string keys = fmt::format(R"("shuffle": {})", shuffle);
  if (padding_slot != -1) keys += fmt::format(R"(, "padding_slot": {})", padding_slot);
  for (const std::string& part : cached_parts()) {
    const Extents shape = cache_shape(part);
    keys +=
        fmt::format(R"(, "{}_cache": {{{}}})", part,
                    layout.empty() ? operand_keys(cache_dtype, "blocks", shape, scattered)
                                   : fmt::format(R"("dtype": "{}", "shape": ["blocks", {}], "layout": "{}")",
                                                 name_of(cache_dtype),
                                                 fmt::join(shape.begin() + 1, shape.end(), ", "), layout));
    if (size_of(cache_dtype) == 1)
      keys += fmt::format(R"(, "{}_scale": {{"per": "{}"}})", part, scale_per_of(part));
  }
  return keys;
}

std::string KvCase::write_spec() const {
  std::string spec =
      fmt::format(R"({{"op": "kv_write", {}, "slots": {{"dtype": "{}"}}, "in_place": {}, "return_kv": {})",
                  cache_keys(), name_of(index_dtype), in_place, return_kv);
  const auto add = [&](const std::string& name, DType type, int count, int size) {
    spec += fmt::format(R"(, "{}": {{{}}})", name, operand_keys(type, "M", {0, count, size}, scattered));
  };
  if (q_heads != 0) add("q", q_dtype, q_heads, channels);
  if (q_heads != 0 && !in_place) add("q_out", q_dtype, q_heads, channels);
  for (const std::string& part : cached_parts()) {
    add(part, dtype_of(part), heads, channels_of(part));
    if (return_kv) add(part + "_out", cache_dtype, heads, channels_of(part));
  }
  if (norm) {
    spec += fmt::format(R"(, "norm": {{"eps": {}, "weight": "{}", "channels": [{}, {}], "k_only": {}}})", eps,
                        one_plus ? "one_plus" : "plain", norm->begin, norm->end, norm_k_only);
    spec += fmt::format(R"(, "k_weight": {{"dtype": "{}", "strides": [{}]}})", name_of(weight_dtype),
                        scattered ? 3 : 1);
    if (q_heads != 0 && !norm_k_only)
      spec += fmt::format(R"(, "q_weight": {{"dtype": "{}"}})", name_of(weight_dtype));
  }
  if (rope) {
    spec += fmt::format(
        R"(, "rope": {{"style": "{}", "channels": [{}, {}], "k_only": {}, "interleaved": {}{}}}, "cos_sin": {{{}}}, "positions": {{"dtype": "{}"}})",
        gptj ? "gptj" : "neox", rope->begin, rope->end, rope_k_only, interleaved,
        sections.empty() ? "" : fmt::format(R"(, "sections": [{}])", fmt::join(sections, ", ")),
        operand_keys(table_dtype, "P", {0, rope->end - rope->begin}, scattered), name_of(index_dtype));
  }
  if (divides) spec += R"(, "scale_rule": "divisor")";
  return spec + '}';
}

tools::HostTensors KvCase::write_inputs(unsigned seed) const {
  std::mt19937 random(seed);
  tools::HostTensors inputs = {{"slots", tensor_of(index_dtype, {tokens}, slots_for(*this, random))}};
  if (q_heads != 0) inputs["q"] = random_tensor(q_dtype, {tokens, q_heads, channels}, random(), 3);
  if (q_heads != 0 && !in_place) inputs["q_out"] = poisoned(q_dtype, inputs["q"].shape);
  for (const std::string& part : cached_parts()) {
    inputs[part] = random_tensor(dtype_of(part), {tokens, heads, channels_of(part)}, random(), 6);
    inputs[part + "_cache"] = poisoned(cache_dtype, cache_shape(part));
    if (return_kv) inputs[part + "_out"] = poisoned(cache_dtype, inputs[part].shape);
    if (size_of(cache_dtype) != 1) continue;
    if (scale_per_of(part) == "token_head") {
      inputs[part + "_scale"] =
          poisoned(f32, block_size == 0 ? Extents{capacity(), heads}
                                        : Extents{capacity() / block_size, block_size, heads});
    } else {
      // Not powers of two, all different, and small enough that some of v saturates.
      std::vector<double> scales(scale_per_of(part) == "head" ? heads : 1);
      for (size_t i = 0; i < scales.size(); ++i)
        scales[i] = (part == "k" ? 0.04 : 0.03) * seed * static_cast<double>(i + 1);
      inputs[part + "_scale"] = tensor_of(f32, {std::ssize(scales)}, scales);
    }
  }
  if (norm) inputs["k_weight"] = random_tensor(weight_dtype, {norm->end - norm->begin}, random());
  if (norm && q_heads != 0 && !norm_k_only)
    inputs["q_weight"] = random_tensor(weight_dtype, {norm->end - norm->begin}, random());
  if (rope) {
    const Extents shape = sections.empty() ? Extents{tokens} : Extents{3, tokens};
    std::vector<double> positions(count_of(shape));
    for (double& position : positions) position = static_cast<double>(random() % kPositions);
    inputs["positions"] = tensor_of(index_dtype, shape, positions);
    inputs["cos_sin"] = random_tensor(table_dtype, {kPositions, rope->end - rope->begin}, random());
  }
  return inputs;
}

std::string KvCase::gather_spec(std::string_view rows, std::string_view lookup) const {
  const std::string v = v_channels == 0 ? "" : fmt::format(R"("v": {{"dtype": "{}"}}, )", name_of(v_dtype));
  return fmt::format(R"({{"op": "kv_gather", "k": {{"dtype": "{}", "shape": [{}, {}, {}]}}, {}{}, {}}})",
                     name_of(dtype), rows, heads, channels, v, cache_keys(), lookup);
}

tools::HostTensors KvCase::full_caches() const {
  const tools::HostTensors shapes = write_inputs();
  tools::HostTensors caches;
  for (const std::string& part : cached_parts()) {
    caches[part + "_cache"] = random_tensor(cache_dtype, cache_shape(part), part[0], 30);
    if (const auto scale = shapes.find(part + "_scale"); scale != shapes.end())
      caches[scale->first] = random_tensor(f32, scale->second.shape, part[0]);
  }
  return caches;
}

std::vector<KvCase> kv_transform_cases() {
  using Range = KvCase::Range;
  return {
      {.channels = 128},
      {.channels = 256, .dtype = f16, .table_dtype = f32, .one_plus = true, .gptj = true, .in_place = true},
      {.dtype = f32, .index_dtype = i32, .rope = Range{0, 32}, .in_place = true},
      {.channels = 80, .norm = {}, .rope = Range{0, 20}},
      {.channels = 46, .cache_dtype = bf16, .return_kv = true},
      {.channels = 45, .norm = Range{3, 40}, .rope = Range{7, 33}, .gptj = true},
      {.channels = 72, .rope = {}},
      {.norm_k_only = true, .rope = {}},
      {.heads = 1, .rope = Range{16, 48}, .scale_per = "head"},
      {.channels = 2, .v_channels = 1},
      {.scattered = true, .return_kv = true},
      {.channels = 192, .v_channels = 128, .norm_k_only = true, .rope = Range{128, 192}, .layout = "packed"},
      {.q_heads = 0,
       .heads = 1,
       .channels = 576,
       .v_channels = 0,
       .norm = Range{0, 512},
       .rope = Range{512, 576},
       .gptj = true,
       .block_size = 64},
      {.q_heads = 0, .norm = {}, .rope = {}, .cache_dtype = bf16},
  };
}

std::vector<KvCase> kv_cache_cases() {
  const auto stored = [](KvCase c) {
    c.q_heads = 0;
    c.norm = c.rope = std::nullopt;
    return c;
  };
  return {
      stored({.cache_dtype = e5m2, .block_size = 24, .layout = "hnd", .scale_per = "head"}),
      stored({.channels = 46, .cache_dtype = f16, .block_size = 1, .padding_slot = 0}),
      stored({.v_channels = 40, .scattered = true, .block_size = 0, .scale_per = "token_head"}),
      {.v_channels = 0,
       .layout = "blocks_first",
       .scale_per = "token_head",
       .padding_slot = 5,
       .return_kv = true},
      {.channels = 128, .block_size = 32, .shuffle = true, .scale_per = "head", .consecutive = true},
      stored(
          {.channels = 16, .v_channels = 23, .shuffle = true, .scale_per = "token_head", .return_kv = true}),
      stored({.v_channels = 8,
              .cache_dtype = bf16,
              .block_size = 24,
              .layout = "blocks_first",
              .shuffle = true}),
      stored({.heads = 1,
              .channels = 1024,
              .dtype = f32,
              .cache_dtype = f16,
              .shuffle = true,
              .consecutive = true}),
      stored({.v_channels = 46, .scattered = true, .shuffle = true}),
      {.scale_per = "head", .v_scale_per = "token_head", .divides = true},
  };
}

}  // namespace jit::test
