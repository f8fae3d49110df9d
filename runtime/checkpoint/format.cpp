#include "runtime/checkpoint/format.hpp"

#include <fmt/format.h>
#include <jit/error.hpp>

namespace jit {
namespace {

using Extents = std::vector<i64>;

const Words kFloats = {"float32", "bfloat16", "float16"};

Format whole(const char* block, const char* preset) { return {.block = block, .preset = preset}; }

Format tiled(const char* preset) {
  return {.block = std::array<i64, 2>{128, 128}, .scale_inv = true, .preset = preset, .columns = 128};
}

i64 pieces(i64 extent, i64 size) { return (extent + size - 1) / size; }

// The experts' axis, if there is one, and then `last`.
Extents ending(const Extents& shape, const Extents& last) {
  Extents result(shape.begin(), shape.end() - 2);
  result.insert(result.end(), last.begin(), last.end());
  return result;
}

std::vector<Extents> one_value(const Extents& shape) {
  return {ending(shape, {}), ending(shape, {1}), ending(shape, {1, 1})};
}

std::vector<Extents> fp8_scale_shapes(const Block& block, const Extents& shape, i64 n, i64 k) {
  if (const auto* sides = std::get_if<std::array<i64, 2>>(&block))
    return {ending(shape, {pieces(n, (*sides)[0]), pieces(k, (*sides)[1])})};
  if (block == Block("row")) return {ending(shape, {n, 1}), ending(shape, {n})};
  return one_value(shape);
}

// Some names do not mention their matrix, unless its module has several.
std::string bare(const std::string& matrix, const char* name) {
  return matrix.empty() || matrix == "weight" ? name : matrix + '_' + name;
}

// Eight codes or zeros share an int32. AWQ and GPTQ store the matrix transposed.
std::vector<StoredTensor> int4_tensors(const Format& format, const std::string& matrix, const Extents& shape,
                                       i64 groups) {
  const i64 n = shape[shape.size() - 2], k = shape.back();
  const auto tensor = [&](std::string_view role, const char* suffix, const Extents& last,
                          const char* bare_name, const Extents& transposed) {
    const bool is_bare = !format.layout.empty();
    return StoredTensor{role,
                        {is_bare ? bare(matrix, bare_name) : matrix + suffix},
                        role == "scale" ? kFloats : Words{"int32"},
                        {ending(shape, is_bare ? transposed : last)}};
  };
  const Extents words = format.layout == "awq" ? Extents{k, pieces(n, 8)} : Extents{pieces(k, 8), n};
  std::vector row = {tensor("codes", "_packed", {n, pieces(k, 8)}, "qweight", words),
                     tensor("scale", "_scale", {n, groups}, "scales", {groups, n})};
  if (format.zeros)
    row.push_back(tensor("zeros", "_zero_point", {pieces(n, 8), groups}, "qzeros", {groups, pieces(n, 8)}));
  if (format.reordered) row.push_back(tensor("order", "_g_idx", {k}, "g_idx", {k}));
  return row;
}

// Two codes share a byte. compressed-tensors stores the reciprocal of NVFP4's scale for the whole matrix.
std::vector<StoredTensor> fp4_tensors(const Format& format, const std::string& matrix, const Extents& shape,
                                      i64 groups) {
  const i64 n = shape[shape.size() - 2], k = shape.back();
  if (format.layout == "gpt_oss") {
    return {{"codes", {matrix + "_blocks"}, {"uint8"}, {ending(shape, {n, groups, 16})}},
            {"scale", {matrix + "_scales"}, {"uint8"}, {ending(shape, {n, groups})}}};
  }
  const bool is_nvfp4 = format.codes == "nvfp4", is_modelopt = format.layout == "modelopt";
  std::vector<StoredTensor> row = {
      {"codes", {is_modelopt ? matrix : matrix + "_packed"}, {"uint8"}, {ending(shape, {n, pieces(k, 2)})}},
      {"scale", {matrix + "_scale"}, {is_nvfp4 ? "float8_e4m3fn" : "uint8"}, {ending(shape, {n, groups})}}};
  if (is_modelopt) {
    row.push_back({"factor", {matrix + "_scale_2"}, kFloats, one_value(shape)});
  } else if (is_nvfp4) {
    row.push_back({"divisor", {matrix + "_global_scale"}, kFloats, one_value(shape)});
  }
  return row;
}

}  // namespace

Format named_format(std::string_view name, std::string_view what) {
  const std::pair<std::string_view, Format> named[] = {
      {"block", tiled("vllm_group")},
      {"rowwise", whole("row", "fbgemm_row")},
      {"tensor", whole("tensor", "te_current")},
      {"static", whole("tensor", "static")},
      {"fbgemm_row", whole("row", "fbgemm_row")},
      {"mslk_row", whole("row", "mslk_row")},
      {"vllm_group", tiled("vllm_group")},
      {"deepgemm_1x128", tiled("deepgemm_1x128")},
      {"deepgemm_128x128", tiled("deepgemm_1x128")},  // The weights' half of the same pair.
      {"te_1x128", tiled("te_1x128")},
      {"te_128x128", tiled("te_1x128")},
      {"te_current", whole("tensor", "te_current")},
  };
  Words names;
  for (const auto& entry : named) names.push_back(entry.first);
  if (const auto index = find_word(name, names)) return named[*index].second;
  throw InputError(fmt::format("{} is \"{}\": {}", what, name, suggest(name, names)));
}

std::vector<StoredTensor> stored_tensors(const Format& format, const std::string& matrix,
                                         const Extents& shape) {
  if (shape.size() < 2) throw InputError(fmt::format("{} is no matrix", matrix));
  const i64 n = shape[shape.size() - 2], k = shape.back();
  const i64 groups = format.group == 0 ? 1 : pieces(k, format.group);
  if (format.codes == "int4") return int4_tensors(format, matrix, shape, groups);
  if (!format.is_fp8()) return fp4_tensors(format, matrix, shape, groups);
  // Tools write each other's methods, each with its own names.
  const auto either = [&](const std::string& usual, const std::string& inverse) {
    return format.scale_inv ? std::vector{inverse, usual} : std::vector{usual, inverse};
  };
  Words dtypes = {"uint8", "float8_e8m0fnu"};  // A byte is an exponent.
  if (format.scale_dtype != "torch.uint8") dtypes.insert(dtypes.begin(), kFloats.begin(), kFloats.end());
  std::vector<StoredTensor> row = {{"codes", {matrix}, {"float8_e4m3fn"}, {shape}},
                                   {"scale", either(matrix + "_scale", matrix + "_scale_inv"), dtypes,
                                    fp8_scale_shapes(format.block, shape, n, k)},
                                   {"blank", {matrix + "_zero_point"}}};
  if (format.preset == "static") {
    row.push_back({"input_scale", either(bare(matrix, "input_scale"), bare(matrix, "activation_scale")),
                   kFloats, one_value(shape)});
    row.push_back({"blank", {bare(matrix, "input_zero_point")}});
  }
  return row;
}

Words bare_tensors() { return {"qweight", "scales", "qzeros", "g_idx"}; }

Words harmless_tensors() {
  return split_list(
      "weight_shape, "
      // They say how activations could be rounded.
      "input_scale, activation_scale, input_global_scale, input_zero_point, input_scale_ub, output_scale, "
      "output_zero_point, "
      // They belong to an FP8 KV cache or to FP8 attention.
      "k_scale, v_scale, kv_scale, q_scale, prob_scale, prob_output_scale, k_zero_point, v_zero_point, "
      "q_zero_point");
}

}  // namespace jit
