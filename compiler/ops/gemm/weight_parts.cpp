#include "compiler/ops/gemm/weight_parts.hpp"

#include <numeric>

#include <fmt/format.h>
#include <jit/ops.hpp>

namespace jit {
namespace {

i64 rows_of(const Gemm::WeightPart& part) { return part.b.codes.extent(1).constant().value(); }

std::string format_of(const Gemm::Factor& b) {
  if (!b.packed) return std::string(name_of(b.codes.dtype));
  const Packing& packing = b.packed->packing;
  return fmt::format("{} in groups of {} with {} scales{}", packing.name(), packing.group,
                     name_of(packing.scale_dtype), packing.has_zeros ? " and zeros" : "");
}

// A scale for the tensor is one for each row, with a stride of 0.
std::string scales_of(const Gemm::Factor& b) {
  return b.block_scaled() ? fmt::format("{}scales for blocks of [{}, {}]", b.has_exponents() ? "e8m0 " : "",
                                        b.grid.rows, b.grid.cols)
                          : "scales for rows or the tensor";
}

}  // namespace

std::vector<WeightCodes> read_weight_codes(SpecReader& spec) {
  if (spec["b_parts"]) spec["b_parts"].fail("in JSON the list of parts is b; in C++, give b_parts or b");
  if (!spec["b"].is_array()) return {WeightCodes::read(spec, "b", 2)};
  for (const char* key : {"b_scale", "b_packing", "bias"}) {
    if (spec[key]) spec[key].fail(R"(b is a list, and each part has its own "scale", "packing" and "bias")");
  }
  if (spec["k_ends"]) spec["k_ends"].fail("this needs b as one matrix, and not a list");

  std::vector<WeightCodes> parts;
  for (const Node& part : spec["b"].items(1, Gemm::kMostWeightParts)) {
    const Words keys = split_list(WeightPartSpec::kKeys);
    part.allow_keys(keys);
    const std::string name = fmt::format("b{}", parts.size());
    for (const auto& key : keys) {
      spec.alias(key == "codes" ? name : fmt::format("{}_{}", name, key), part[key],
                 fmt::format("b/{}/{}", parts.size(), key));
    }
    const WeightCodes& weights = parts.emplace_back(WeightCodes::read(spec, name, 2));
    if (!weights.codes.extent(-2).constant())
      weights.holder["shape"].fail("the rows of a part are a number, and not a name");
  }
  return parts;
}

void read_weight_parts(SpecReader& spec, const std::vector<WeightCodes>& codes, Gemm& op) {
  i64 rows = 0;
  for (const WeightCodes& weights : codes) {
    const std::string& name = weights.codes.name;
    const Gemm::WeightPart part{read_factor(spec, weights), read_bias(spec, name + "_bias", weights.codes)};
    if (op.weight_parts.empty()) op.b = part.b;
    const auto expect_alike = [&](const Node& place, std::string_view own, std::string_view other) {
      if (own != other)
        place.fail(fmt::format("parts must be alike: this has {}, and another {}", own, other));
    };
    expect_alike(weights.holder, format_of(part.b), format_of(op.b));
    expect_alike(spec[name + "_scale"], scales_of(part.b), scales_of(op.b));
    expect_alike(weights.holder, fmt::format("{} matrices", part.b.codes.extent(0).text(spec.dims())),
                 op.batches().text(spec.dims()) + " matrices");
    if (part.bias && op.bias)
      expect_alike(spec[name + "_bias"], name_of(part.bias->dtype), name_of(op.bias->dtype));
    if (part.bias) op.bias = part.bias;
    if (part.b.grid.block == ScaleGrid::Block::row) op.b.grid = part.b.grid;
    rows += rows_of(op.weight_parts.emplace_back(part));
  }
  op.b.codes.shape[1] = rows;
  spec.limit(spec["b"], rows, Gemm::kLargestExtent);
}

void arrange_weight_parts(const SpecReader& spec, Gemm& op) {
  std::vector<Gemm::WeightPart>& parts = op.weight_parts;
  if (op.epilogue.gated && parts.size() > 1) {
    if (parts.size() != 2 || rows_of(parts[0]) != rows_of(parts[1]))
      spec["b"].fail("under a gated epilogue the parts are gate and up: two, with as many rows each");
    // A tile has rows of both, so no one scale covers it.
    if (op.b.scaled() && !op.b.block_scaled()) op.b.grid.block = ScaleGrid::Block::row;
  }
  std::erase_if(parts, [](const Gemm::WeightPart& part) { return rows_of(part) == 0; });
  if (parts.size() != 1) return;
  op.b = parts[0].b;
  op.bias = parts[0].bias;
  parts.clear();
}

std::vector<Gemm::WeightPart> Gemm::weights() const {
  return weight_parts.empty() ? std::vector<WeightPart>{{b, bias}} : weight_parts;
}

i64 Gemm::seam_divisor() const {
  i64 divisor = 0;
  for (size_t i = 1; i < weight_parts.size() && !paired(); ++i)
    divisor = std::gcd(divisor, rows_of(weight_parts[i - 1]));
  return divisor;
}

int Gemm::vector_width(const Operand& operand) const {
  return static_cast<int>(std::gcd(operand.vector_width(dims), seam_divisor()));
}

}  // namespace jit
