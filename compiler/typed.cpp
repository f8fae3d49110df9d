#include <jit/ops.hpp>
#include <nlohmann/json.hpp>

namespace jit {
namespace {

using nlohmann::json;

// Members that come to null are left out.
json object(std::initializer_list<std::pair<const char*, json>> members) {
  json result = json::object();
  for (const auto& [key, value] : members) {
    if (!value.is_null()) result[key] = value;
  }
  return result;
}

json of(const TensorSpec& tensor);
json of(const RecipeSpec& recipe);
json of(const NormSpec& norm);
json of(const RopeSpec& rope);
json of(const KvCacheSpec& cache);
json of(const KvScaleSpec& scale);
json of(DType dtype) { return name_of(dtype); }

template <class T>
  requires std::constructible_from<json, T>
json of(const T& value) {
  return value;
}

template <class... Ts>
json of(const std::variant<Ts...>& value) {
  return std::visit([](const auto& held) { return json(held); }, value);
}

template <class T>
json of(const std::optional<T>& value) {
  return value ? of(*value) : json();
}

json of(const std::vector<Size>& sizes) {
  json list;
  for (const Size& size : sizes) list.push_back(of(size));
  return list;
}

json of(const DimSpecs& dims) {
  json result;
  for (const auto& [name, dim] : dims) {
    result[name] = object({{"min", of(dim.min)}, {"max", of(dim.max)}, {"multiple_of", of(dim.multiple_of)}});
  }
  return result;
}

json of(const TensorSpec& tensor) {
  return object({{"dtype", of(tensor.dtype)},
                 {"shape", of(tensor.shape)},
                 {"strides", of(tensor.strides)},
                 {"align", of(tensor.align)}});
}

json of(const InputSpecs& inputs) {
  json result;
  for (const auto& [name, tensor] : inputs) result[name] = of(tensor);
  return result;
}

json of(const ScaleSpec& scale) {
  return object({{"block", of(scale.block)}, {"layout", of(scale.layout)}, {"strides", of(scale.strides)}});
}

json of(const RecipeSpec& recipe) {
  return object({{"preset", of(recipe.preset)},
                 {"format", of(recipe.format)},
                 {"block", of(recipe.block)},
                 {"rule", of(recipe.rule)},
                 {"amax_floor", of(recipe.amax_floor)},
                 {"pow2", of(recipe.pow2)},
                 {"scale_layout", of(recipe.scale_layout)},
                 {"inf_to_nan", of(recipe.inf_to_nan)}});
}

json of(const NormSpec& norm) {
  return object({{"eps", of(norm.eps)},
                 {"weight", of(norm.weight)},
                 {"channels", of(norm.channels)},
                 {"k_only", of(norm.k_only)}});
}

json of(const RopeSpec& rope) {
  return object({{"style", of(rope.style)},
                 {"sections", of(rope.sections)},
                 {"interleaved", of(rope.interleaved)},
                 {"channels", of(rope.channels)},
                 {"k_only", of(rope.k_only)}});
}

json of(const KvCacheSpec& cache) {
  return object({{"dtype", of(cache.dtype)},
                 {"shape", of(cache.shape)},
                 {"strides", of(cache.strides)},
                 {"align", of(cache.align)},
                 {"layout", of(cache.layout)}});
}

json of(const KvScaleSpec& scale) { return object({{"per", of(scale.per)}, {"strides", of(scale.strides)}}); }

Spec parse(std::initializer_list<std::pair<const char*, json>> members) {
  return Spec::parse(object(members).dump(-1, ' ', false, json::error_handler_t::replace));
}

}  // namespace

QuantizeSpec::operator Spec() const {
  return parse({{"op", "quantize"},
                {"x", of(x)},
                {"recipe", of(recipe)},
                {"pad_to", of(pad_to)},
                {"pad_rows_to", of(pad_rows_to)},
                {"transpose", transpose},
                {"scale_ub", of(scale_ub)},
                {"row_counts", of(row_counts)},
                {"q", of(q)},
                {"scale", of(scale)},
                {"q_t", of(q_t)},
                {"scale_t", of(scale_t)},
                {"multiplier", of(multiplier)},
                {"amax", of(amax)},
                {"activation", of(activation)},
                {"norm", of(norm)},
                {"weight", of(weight)},
                {"residual", of(residual)},
                {"prologue", of(prologue)},
                {"inputs", of(inputs)},
                {"dims", of(dims)}});
}

DequantizeSpec::operator Spec() const {
  return parse(
      {{"op", "dequantize"}, {"q", of(q)}, {"scale", of(scale)}, {"out", of(out)}, {"dims", of(dims)}});
}

AmaxSpec::operator Spec() const {
  return parse({{"op", "amax"}, {"x", of(x)}, {"amax", of(amax)}, {"dims", of(dims)}});
}

DelayedUpdateSpec::operator Spec() const {
  return parse({{"op", "delayed_update"},
                {"history", of(history)},
                {"format", of(format)},
                {"margin", of(margin)},
                {"algorithm", of(algorithm)},
                {"amax", of(amax)},
                {"multiplier", of(multiplier)},
                {"dims", of(dims)}});
}

GemmSpec::operator Spec() const {
  return parse({{"op", "gemm"},
                {"a", of(a)},
                {"b", of(b)},
                {"a_scale", of(a_scale)},
                {"b_scale", of(b_scale)},
                {"out", of(out)},
                {"bias", of(bias)},
                {"group_sizes", of(group_sizes)},
                {"row_counts", of(row_counts)},
                {"accumulate", accumulate},
                {"fast_accum", fast_accum},
                {"batch_invariant", batch_invariant},
                {"constant_weights", constant_weights},
                {"expected_rows", of(expected_rows)},
                {"recipe", of(recipe)},
                {"out_scale", of(out_scale)},
                {"scale_ub", of(scale_ub)},
                {"multiplier", of(multiplier)},
                {"amax", of(amax)},
                {"epilogue", of(epilogue)},
                {"inputs", of(inputs)},
                {"activation", of(activation)},
                {"dims", of(dims)}});
}

KvWriteSpec::operator Spec() const {
  return parse({{"op", "kv_write"},
                {"q", of(q)},
                {"k", of(k)},
                {"v", of(v)},
                {"norm", of(norm)},
                {"rope", of(rope)},
                {"q_weight", of(q_weight)},
                {"k_weight", of(k_weight)},
                {"cos_sin", of(cos_sin)},
                {"positions", of(positions)},
                {"slots", of(slots)},
                {"k_cache", of(k_cache)},
                {"v_cache", of(v_cache)},
                {"k_scale", of(k_scale)},
                {"v_scale", of(v_scale)},
                {"padding_slot", of(padding_slot)},
                {"shuffle", of(shuffle)},
                {"scale_rule", of(scale_rule)},
                {"in_place", of(in_place)},
                {"return_kv", of(return_kv)},
                {"q_out", of(q_out)},
                {"k_out", of(k_out)},
                {"v_out", of(v_out)},
                {"dims", of(dims)}});
}

KvGatherSpec::operator Spec() const {
  return parse({{"op", "kv_gather"},
                {"k_cache", of(k_cache)},
                {"v_cache", of(v_cache)},
                {"k_scale", of(k_scale)},
                {"v_scale", of(v_scale)},
                {"padding_slot", of(padding_slot)},
                {"shuffle", of(shuffle)},
                {"slots", of(slots)},
                {"block_table", of(block_table)},
                {"seq_lens", of(seq_lens)},
                {"seq_starts", of(seq_starts)},
                {"k", of(k)},
                {"v", of(v)},
                {"dims", of(dims)}});
}

}  // namespace jit
