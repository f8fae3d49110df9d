#include "tests/random/sample.hpp"

#include <algorithm>
#include <numeric>

#include <nlohmann/json.hpp>

namespace jit::test {
namespace {

using draw::between;
using draw::chance;
using draw::one_of;
using nlohmann::json;
using i64 = std::int64_t;

constexpr size_t kMostNames = 32;

// What the op itself needs promised of a name.
i64 divisor_of(const json& spec, const std::string& name) {
  return spec.value(json::json_pointer("/dims/" + name + "/multiple_of"), 1);
}

void replace_in_shapes(json& operands, const json& name, const json& value) {
  if (operands.contains("inputs")) replace_in_shapes(operands["inputs"], name, value);
  for (json& operand : operands) {
    for (size_t i = 0; operand.is_array() && i < operand.size(); ++i)
      replace_in_shapes(operand[i], name, value);
    if (operand.contains("shape"))
      std::replace(operand["shape"].begin(), operand["shape"].end(), name, value);
  }
}

void fix_some_names(json& spec, Sample& sample) {
  const int percent = one_of({100, 60, 60, 0});
  std::erase_if(sample.dims, [&](const auto& dim) {
    const bool must = sample.fixed_names.contains(dim.first);
    if (!must && (sample.kept_names.contains(dim.first) || !chance(percent))) return false;
    if (spec.contains("dims")) spec["dims"].erase(dim.first);
    replace_in_shapes(spec, dim.first, dim.second);
    return true;
  });
}

// The axes nest in some order. Each stride but the innermost is a multiple of `granule`.
Extents draw_strides(const Extents& shape, i64 granule, bool keep_rows) {
  std::vector<size_t> inner_first(shape.size());
  std::iota(inner_first.rbegin(), inner_first.rend(), 0);
  for (size_t i = keep_rows ? 1 : 0; i + 1 < shape.size(); ++i) {
    if (chance(35)) std::swap(inner_first[i], inner_first[between(i + 1, shape.size() - 1)]);
  }
  Extents strides(shape.size());
  i64 stride = keep_rows ? 1 : one_of({1, 1, 1, 1, 2, 3});
  for (const size_t axis : inner_first) {
    strides[axis] = stride;
    stride = ((stride * std::max<i64>(shape[axis], 1) + granule - 1) / granule + between(0, 2)) * granule;
  }
  return strides;
}

// `operand` has the largest shape at which the parser or the launch looks for overlap.
void draw_layout(json& keys, Sample& sample, const OperandInfo& operand, bool rough) {
  const bool tma = sample.for_tma.contains(operand.name);
  rough = rough && !tma;
  keys.erase("strides");
  keys.erase("align");
  if (rough) keys["align"] = size_of(operand.dtype) << one_of({0, 0, 1, 2, 4, 8});
  if (operand.name.ends_with("_cache") && keys.contains("layout")) return;
  if (!tma && chance(rough ? 15 : 60)) return;

  const i64 granule = rough ? one_of({1, 1, 2, 4, 8, 16, 16}) : 16;
  Extents strides = draw_strides(operand.shape, granule, !rough);
  // Indices keep their values: slots, for one, must differ.
  if (operand.access == Access::read && operand.dtype < DType::i32 && !strides.empty() && chance(12)) {
    if (!tma || strides.size() == 3) strides[tma ? 0 : between(0, std::ssize(strides) - 1)] = 0;
  }
  keys["strides"] = strides;
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    if ((strides[axis] == 1 && !rough) || sample.dims.size() == kMostNames || !chance(15)) continue;
    // Equal strides share a name.
    const std::string name = (tma ? "tma" : "s") + std::to_string(strides[axis]);
    keys["strides"][axis] = name;
    sample.dims[name] = strides[axis];
  }
}

// Where the spec describes an operand.
json::json_pointer place_of(const json& spec, const std::string& name) {
  if (const json::json_pointer input("/inputs/" + name); spec.contains(input)) return input;
  if (!spec.value("b", json()).is_array() || !name.starts_with('b')) return json::json_pointer("/" + name);
  return json::json_pointer("/b") / name.substr(1, 1) / (name.size() == 2 ? "codes" : name.substr(3));
}

void draw_layouts(json& spec, Sample& sample) {
  DimValues roomy = sample.dims;
  for (auto& [name, value] : roomy) value = std::max({value, i64{2}, divisor_of(spec, name)});
  const int percent = one_of({0, 15, 15, 50, 100});
  for (const OperandInfo& operand : Spec::parse(spec.dump()).operands(roomy)) {
    if (sample.dense.contains(operand.name)) continue;
    const json::json_pointer place = place_of(spec, operand.name);
    json keys = spec.value(place, json::object());
    draw_layout(keys, sample, operand, chance(percent));
    if (!keys.empty() || spec.contains(place)) spec[place] = keys;
  }
}

void draw_promises(json& spec, const DimValues& dims) {
  for (const auto& [name, value] : dims) {
    const bool tma = name.starts_with("tma");
    if (tma || chance(50)) {
      const i64 divisor = std::gcd(value, tma ? 16 : one_of({16, 128, 24}));
      spec["dims"][name]["multiple_of"] = std::lcm(divisor, divisor_of(spec, name));
    }
    if (chance(20)) spec["dims"][name]["min"] = one_of({value, value / 2});
    if (chance(20)) spec["dims"][name]["max"] = one_of({value, 4 * value + 1});
  }
}

}  // namespace

Sample draw_sample() {
  // In proportion to the paths through each op's kernels.
  constexpr std::pair<int, Sample (*)()> kShares[] = {
      {3, draw_amax},      {2, draw_delayed_update}, {5, draw_dequantize}, {22, draw_quantize},
      {7, draw_kv_gather}, {15, draw_kv_write},      {32, draw_gemm},      {9, draw_moe},
      {3, draw_route},     {2, draw_pack4},          {15, draw_attention}, {2, draw_clear_rows}};
  int total = 0;
  for (const auto& share : kShares) total += share.first;
  const auto* op = kShares;
  for (i64 lot = between(0, total - 1); lot >= op->first; ++op) lot -= op->first;
  Sample sample = op->second();

  json spec = json::parse(sample.spec);
  fix_some_names(spec, sample);
  draw_layouts(spec, sample);
  draw_promises(spec, sample.dims);
  sample.spec = spec.dump();
  return sample;
}

std::vector<double> draw_counts(i64 count, i64 most, DType dtype) {
  const double huge = dtype == DType::i64 ? 0x1p32 : 0x1p31 - 1;
  std::vector<double> counts(count);
  for (double& value : counts) {
    const auto all = static_cast<double>(most);
    value = chance(25) ? one_of({0.0, all, all, all + 1, -1.0, huge, 1 - huge})
                       : static_cast<double>(between(0, most));
  }
  return counts;
}

}  // namespace jit::test
