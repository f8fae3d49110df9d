#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include <jit/spec.hpp>

// Specs as C++ values, for designated initializers. Each field is the JSON key of the same name, and one
// that is left alone is left out. They convert to a Spec through the one parser, so the checks, the
// messages and the hash are those of the JSON.

// Lists a struct's fields, which are then the keys that the parser allows. The binding fails to compile if
// one is left out. New fields go last, since programs may initialize by position.
#define KERNJIT_KEYS(...)                                                                         \
  static void count_fields(const auto& all) { [[maybe_unused]] const auto& [__VA_ARGS__] = all; } \
  auto visit_fields(auto visit) const { return count_fields(*this), visit(__VA_ARGS__); }         \
  static constexpr std::string_view kKeys = #__VA_ARGS__

namespace jit {

using Size = std::variant<std::int64_t, std::string>;  // A number, or a name bound at launch.
using Block = std::variant<std::string, std::array<std::int64_t, 2>>;

struct DimSpec {
  std::optional<std::int64_t> min = {}, max = {}, multiple_of = {};

  KERNJIT_KEYS(min, max, multiple_of);
};
using DimSpecs = std::map<std::string, DimSpec>;

struct TensorSpec {
  std::optional<DType> dtype = {};
  std::vector<Size> shape = {}, strides = {};
  std::optional<int> align = {};

  KERNJIT_KEYS(dtype, shape, strides, align);
};

using InputSpecs = std::map<std::string, TensorSpec>;

struct ScaleSpec {
  Block block;
  std::optional<std::string> layout = {};
  std::vector<Size> strides = {};
  std::vector<Size> shape = {};     // For moe: [E] with the block "tensor" is a scale for each expert.
  std::optional<DType> dtype = {};  // For weights: u8 is e8m0.

  KERNJIT_KEYS(block, layout, strides, shape, dtype);
};

struct RecipeSpec {
  std::optional<std::string> preset = {};
  std::optional<DType> format = {};
  std::optional<Block> block = {};
  std::optional<std::string> rule = {};
  std::optional<float> amax_floor = {};
  std::optional<bool> pow2 = {};
  std::optional<std::string> scale_layout = {};
  bool inf_to_nan = false;

  KERNJIT_KEYS(preset, format, block, rule, amax_floor, pow2, scale_layout, inf_to_nan);
};

struct NormSpec {
  std::optional<float> eps = {};
  std::optional<std::string> weight = {};
  std::optional<std::array<std::int64_t, 2>> channels = {};  // This and k_only are for kv_write.
  std::optional<bool> k_only = {};

  KERNJIT_KEYS(eps, weight, channels, k_only);
};

struct QuantizeSpec {
  TensorSpec x;
  RecipeSpec recipe;
  std::optional<std::int64_t> pad_to = {}, pad_rows_to = {};
  bool transpose = false;
  std::optional<TensorSpec> scale_ub = {}, row_counts = {}, q = {}, scale = {}, q_t = {}, scale_t = {};
  std::optional<TensorSpec> multiplier = {}, amax = {};
  std::optional<std::string> activation = {};
  std::optional<NormSpec> norm = {};
  std::optional<TensorSpec> weight = {}, residual = {};
  DimSpecs dims = {};
  std::optional<std::string> prologue = {};
  InputSpecs inputs = {};
  std::optional<TensorSpec> k_ends = {};

  KERNJIT_KEYS(x, recipe, pad_to, pad_rows_to, transpose, scale_ub, row_counts, q, scale, q_t, scale_t,
               multiplier, amax, activation, norm, weight, residual, dims, prologue, inputs, k_ends);
  operator Spec() const;
};

struct DequantizeSpec {
  TensorSpec q;
  ScaleSpec scale;
  TensorSpec out;
  DimSpecs dims = {};

  KERNJIT_KEYS(q, scale, out, dims);
  operator Spec() const;
};

struct ClearRowsSpec {
  TensorSpec x;
  TensorSpec row_counts;
  DimSpecs dims = {};

  KERNJIT_KEYS(x, row_counts, dims);
  operator Spec() const;
};

struct AmaxSpec {
  TensorSpec x;
  std::optional<TensorSpec> amax = {};
  DimSpecs dims = {};

  KERNJIT_KEYS(x, amax, dims);
  operator Spec() const;
};

struct DelayedUpdateSpec {
  TensorSpec history;
  std::optional<DType> format = {};
  std::optional<std::int64_t> margin = {};
  std::optional<std::string> algorithm = {};
  std::optional<TensorSpec> amax = {}, multiplier = {};
  DimSpecs dims = {};

  KERNJIT_KEYS(history, format, margin, algorithm, amax, multiplier, dims);
  operator Spec() const;
};

// Of the layout that pack4 writes. Store it with packed weights, and give that one when they are used.
inline constexpr std::int64_t kPackingVersion = 1;

struct Pack4Spec {
  std::string format;
  TensorSpec codes, scales;
  std::optional<TensorSpec> zeros = {}, packed = {}, packed_scale = {};
  std::optional<std::int64_t> version = {};
  DimSpecs dims = {};
  std::optional<TensorSpec> tensor_scale = {};

  KERNJIT_KEYS(format, codes, scales, zeros, packed, packed_scale, version, dims, tensor_scale);
  operator Spec() const;
};

struct PackingSpec {
  std::string format;
  std::int64_t version;
  std::vector<Size> shape;
  std::optional<std::int64_t> group = {};
  std::optional<DType> scale_dtype = {};
  bool zeros = false;

  KERNJIT_KEYS(format, version, shape, group, scale_dtype, zeros);
};

// One matrix of a `b` that is a list. Its fields are those of a whole `b`: b, b_scale, bias and b_packing.
struct WeightPartSpec {
  TensorSpec codes = {};
  ScaleSpec scale = {};
  std::optional<TensorSpec> bias = {};
  std::optional<PackingSpec> packing = {};

  KERNJIT_KEYS(codes, scale, bias, packing);
};

struct GemmSpec {
  TensorSpec a, b = {};
  ScaleSpec a_scale = {}, b_scale = {};  // 16-bit operands have none.
  TensorSpec out;
  std::optional<TensorSpec> bias = {}, group_sizes = {}, row_counts = {};
  bool accumulate = false, fast_accum = false, batch_invariant = false, constant_weights = false;
  std::optional<std::string> activation = {};
  DimSpecs dims = {};
  std::optional<std::int64_t> expected_rows = {};
  std::optional<std::string> epilogue = {};
  InputSpecs inputs = {};
  std::optional<RecipeSpec> recipe = {};
  std::optional<TensorSpec> out_scale = {}, scale_ub = {}, multiplier = {}, amax = {}, k_ends = {};
  std::optional<PackingSpec> b_packing = {};
  std::vector<WeightPartSpec> b_parts = {};  // In JSON this list is `b` itself.

  KERNJIT_KEYS(a, b, a_scale, b_scale, out, bias, group_sizes, row_counts, accumulate, fast_accum,
               batch_invariant, constant_weights, activation, dims, expected_rows, epilogue, inputs, recipe,
               out_scale, scale_ub, multiplier, amax, k_ends, b_packing, b_parts);
  operator Spec() const;
};

struct MoeSpec {
  TensorSpec x;
  RecipeSpec recipe;  // The preset "none" leaves the tokens in 16 bits.
  TensorSpec w1 = {};
  ScaleSpec w1_scale = {};
  TensorSpec w2 = {};
  ScaleSpec w2_scale = {};
  TensorSpec ids;
  std::optional<TensorSpec> weights = {}, expert_map = {}, w1_bias = {}, w2_bias = {}, x_scale = {},
                            h_scale = {}, out = {};
  std::optional<std::string> epilogue = {};
  InputSpecs inputs = {};
  bool fast_accum = false, batch_invariant = false;
  DimSpecs dims = {};
  std::optional<PackingSpec> w1_packing = {}, w2_packing = {};

  KERNJIT_KEYS(x, recipe, w1, w1_scale, w2, w2_scale, ids, weights, expert_map, w1_bias, w2_bias, x_scale,
               h_scale, out, epilogue, inputs, fast_accum, batch_invariant, dims, w1_packing, w2_packing);
  operator Spec() const;
};

struct RouteSpec {
  TensorSpec logits;
  std::int64_t top_k = 0;
  std::optional<std::string> scoring = {};
  bool renormalize = false;
  std::optional<TensorSpec> bias = {};
  std::optional<std::int64_t> groups = {}, top_groups = {};
  std::optional<float> scale = {};
  std::optional<TensorSpec> ids = {}, weights = {};
  DimSpecs dims = {};

  KERNJIT_KEYS(logits, top_k, scoring, renormalize, bias, groups, top_groups, scale, ids, weights, dims);
  operator Spec() const;
};

struct RopeSpec {
  std::optional<std::string> style = {};
  std::optional<std::array<std::int64_t, 3>> sections = {};
  bool interleaved = false;
  std::optional<std::array<std::int64_t, 2>> channels = {};
  bool k_only = false;

  KERNJIT_KEYS(style, sections, interleaved, channels, k_only);
};

struct KvCacheSpec {
  std::optional<DType> dtype = {};
  std::vector<Size> shape = {}, strides = {};
  std::optional<int> align = {};
  std::optional<std::string> layout = {};

  KERNJIT_KEYS(dtype, shape, strides, align, layout);
};

struct KvScaleSpec {
  std::optional<std::string> per = {};
  std::vector<Size> strides = {};

  KERNJIT_KEYS(per, strides);
};

struct KvWriteSpec {
  std::optional<TensorSpec> q = {};
  TensorSpec k;
  std::optional<TensorSpec> v = {};
  std::optional<NormSpec> norm = {};
  std::optional<RopeSpec> rope = {};
  std::optional<TensorSpec> q_weight = {}, k_weight = {}, cos_sin = {}, positions = {}, slots = {};
  KvCacheSpec k_cache;
  std::optional<KvCacheSpec> v_cache = {};
  std::optional<KvScaleSpec> k_scale = {}, v_scale = {};
  std::optional<std::int64_t> padding_slot = {};
  bool shuffle = false, in_place = false, return_kv = false;
  std::optional<TensorSpec> q_out = {}, k_out = {}, v_out = {};
  DimSpecs dims = {};
  std::optional<std::string> scale_rule = {};

  KERNJIT_KEYS(q, k, v, norm, rope, q_weight, k_weight, cos_sin, positions, slots, k_cache, v_cache, k_scale,
               v_scale, padding_slot, shuffle, in_place, return_kv, q_out, k_out, v_out, dims, scale_rule);
  operator Spec() const;
};

struct KvGatherSpec {
  KvCacheSpec k_cache;
  std::optional<KvCacheSpec> v_cache = {};
  std::optional<KvScaleSpec> k_scale = {}, v_scale = {};
  std::optional<std::int64_t> padding_slot = {};
  bool shuffle = false;
  std::optional<TensorSpec> slots = {}, block_table = {}, seq_lens = {}, seq_starts = {};
  TensorSpec k;
  std::optional<TensorSpec> v = {};
  DimSpecs dims = {};

  KERNJIT_KEYS(k_cache, v_cache, k_scale, v_scale, padding_slot, shuffle, slots, block_table, seq_lens,
               seq_starts, k, v, dims);
  operator Spec() const;
};

struct AttentionSpec {
  TensorSpec q;
  KvCacheSpec k_cache;
  std::optional<KvCacheSpec> v_cache = {};
  std::optional<KvScaleSpec> k_scale = {}, v_scale = {};
  bool shuffle = false;
  std::optional<std::int64_t> v_channels = {};
  TensorSpec block_table;
  std::optional<TensorSpec> seq_lens = {}, q_starts = {};
  std::optional<float> softmax_scale = {};
  std::optional<bool> causal = {};
  std::optional<std::int64_t> window = {};
  std::optional<TensorSpec> sinks = {};
  std::optional<std::string> score = {}, mask = {};
  InputSpecs inputs = {};
  bool return_lse = false, batch_invariant = false;
  std::optional<RecipeSpec> recipe = {};
  std::optional<TensorSpec> out = {}, lse = {}, out_scale = {}, scale_ub = {}, multiplier = {}, amax = {};
  DimSpecs dims = {};

  KERNJIT_KEYS(q, k_cache, v_cache, k_scale, v_scale, shuffle, v_channels, block_table, seq_lens, q_starts,
               softmax_scale, causal, window, sinks, score, mask, inputs, return_lse, batch_invariant, recipe,
               out, lse, out_scale, scale_ub, multiplier, amax, dims);
  operator Spec() const;
};

}  // namespace jit

#undef KERNJIT_KEYS
