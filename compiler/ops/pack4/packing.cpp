#include "compiler/ops/pack4/packing.hpp"

#include <algorithm>
#include <numeric>

#include <fmt/format.h>
#include <jit/ops.hpp>

namespace jit {

void Packing::read_format(SpecReader& spec, const Node& holder, const std::string& path) {
  // First, since another version may have other formats.
  if (holder["version"].integer_or(kPackingVersion, 0, kMaxElements) != kPackingVersion) {
    holder["version"].fail(fmt::format(
        "this release packs and reads version {} of the layout: pack the checkpoint's codes again",
        kPackingVersion));
  }
  Words names;
  for (const PackedFormat& known : packed_formats()) names.push_back(known.name);
  format = &packed_formats()[holder["format"].word(names)];
  spec.record(path + "version", kPackingVersion);
  spec.record(path + "format", std::string(name()));
}

void Packing::check_group(const Node& place) const {
  if (format->group != 0 && group != format->group)
    place.fail(
        fmt::format("a group of {} has {} elements, and this makes it {}", name(), format->group, group));
  if (format->group == 0 && group % kChunk != 0)
    place.fail(fmt::format("a group is a multiple of {} elements, and this makes it {}", kChunk, group));
  if (const i64 depth = shape.back().constant().value(); depth % group != 0)
    place.fail(fmt::format("a group of {} does not divide K, which is {}", group, depth));
}

void Packing::read_scale_dtype(const Node& node) {
  const DTypes& own = format->scale_dtypes;
  if (own.size() > 1) {
    scale_dtype = read_dtype(node, own);
    return;
  }
  scale_dtype = own[0];
  if (!node) return;
  DTypes known;
  for (const PackedFormat& other : packed_formats())
    known.insert(known.end(), other.scale_dtypes.begin(), other.scale_dtypes.end());
  const DType given = read_dtype(node, known);
  for (const PackedFormat& other : packed_formats()) {
    if (given == scale_dtype || std::ranges::count(other.scale_dtypes, given) == 0) continue;
    node.fail(fmt::format(R"(the scales of {} are {}; the format with such scales is "{}")", name(),
                          name_of(scale_dtype), other.name));
  }
}

void Packing::check_zeros(const Node& place) const {
  if (!format->may_have_zeros) place.fail(fmt::format("{} has no zeros", name()));
}

Packing Packing::read(SpecReader& spec, const std::string& key) {
  const Node node = spec[key];
  node.allow_keys(split_list(PackingSpec::kKeys));
  if (!node["version"]) node["version"].fail("say which version of the layout pack4 wrote");
  Packing packing;
  packing.read_format(spec, node, key + '/');

  std::vector<i64> shape;
  for (const Node& extent : node["shape"].items(2, 3)) shape.push_back(extent.integer(0, kLargestExtent));
  packing.shape.assign(shape.begin(), shape.end());
  spec.record(key + "/shape", shape);

  // What a format leaves no choice of may be left out, and is not recorded.
  const PackedFormat& format = *packing.format;
  packing.group =
      format.group == 0 || node["group"] ? node["group"].integer(1, kLargestExtent) : format.group;
  packing.check_group(node[node["group"] ? "group" : "shape"]);
  packing.read_scale_dtype(node["scale_dtype"]);
  if (format.group == 0) spec.record(key + "/group", packing.group);
  if (format.scale_dtypes.size() > 1)
    spec.record(key + "/scale_dtype", std::string(name_of(packing.scale_dtype)));

  packing.has_zeros = node["zeros"].flag();
  if (packing.has_zeros) packing.check_zeros(node["zeros"]);
  if (packing.has_zeros) spec.record(key + "/zeros", true);
  return packing;
}

int Packing::step_scales() const { return static_cast<int>(kStep / std::gcd(group, kStep)); }

int Packing::unit_bytes() const {
  const int row = kStep / 2 + step_scales() * (size_of(scale_dtype) + (has_zeros ? 1 : 0));
  return static_cast<int>(round_up(i64{kUnitRows} * row, 16));
}

Operand Packing::read_bytes(SpecReader& spec, const std::string& name, Access access) const {
  Shape bytes(shape.begin(), shape.end() - 2);
  bytes.insert(bytes.end(),
               {ceil_div(shape.back(), kStep), ceil_div(shape[shape.size() - 2], kUnitRows), unit_bytes()});
  const Operand packed = spec.operand(name, {.dtypes = {DType::u8}, .shape = bytes, .access = access});
  if (packed.strides != dense_strides(bytes))
    spec[name]["strides"].fail("packed weights are dense: make a contiguous copy");
  if (packed.align < 16) spec[name]["align"].fail("packed weights are aligned to 16 bytes");
  return packed.with_rank(4);
}

Operand Packing::read_row_scales(SpecReader& spec, const std::string& name, Access access) const {
  return spec.operand(name, {.dtypes = {DType::f32},
                             .shape = Shape(shape.begin(), shape.end() - 1),
                             .access = access,
                             .element_aligned = true});
}

void Packing::describe(Launch& launch) const {
  launch.enumerator("kPacking", "Packing", name());
  launch.type("GroupScale", scale_dtype);
  launch.constant("kStepScales", step_scales());
  launch.constant("kHasZeros", has_zeros);
}

}  // namespace jit
