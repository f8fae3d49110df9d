#include "compiler/ops/pack4/packing.hpp"

#include <numeric>

#include <fmt/format.h>
#include <jit/ops.hpp>

namespace jit {
namespace {

const Words kFormatNames = {"mxfp4", "int4"};

}  // namespace

void Packing::read_format(SpecReader& spec, const Node& holder, const std::string& path) {
  // First, since another version may have other formats.
  if (holder["version"].integer_or(kPackingVersion, 0, kMaxElements) != kPackingVersion) {
    holder["version"].fail(fmt::format(
        "this release packs and reads version {} of the layout: pack the checkpoint's codes again",
        kPackingVersion));
  }
  format = static_cast<Format>(holder["format"].word(kFormatNames));
  spec.record(path + "version", kPackingVersion);
  spec.record(path + "format", std::string(name()));
}

void Packing::check_group(const Node& place) const {
  if (format == Format::mxfp4 && group != kChunk)
    place.fail(fmt::format("a group of mxfp4 has {} elements, and this makes it {}", kChunk, group));
  if (group % kChunk != 0)
    place.fail(fmt::format("a group is a multiple of {} elements, and this makes it {}", kChunk, group));
  if (const i64 depth = shape.back().constant().value(); depth % group != 0)
    place.fail(fmt::format("a group of {} does not divide K, which is {}", group, depth));
}

void Packing::read_scale_dtype(const Node& node) {
  if (format == Format::int4) {
    scale_dtype = read_dtype(node, kFloatTypes);
  } else if (node && read_dtype(node, {DType::u8, DType::bf16, DType::f16, DType::f32}) != DType::u8) {
    node.fail(R"(the scales of mxfp4 are u8; the format with such scales is "int4")");
  }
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

  // mxfp4 leaves no choice of group or scales.
  const bool int4 = packing.format == Format::int4;
  if (int4 || node["group"]) packing.group = node["group"].integer(1, kLargestExtent);
  packing.check_group(node[node["group"] ? "group" : "shape"]);
  packing.read_scale_dtype(node["scale_dtype"]);
  if (int4) {
    spec.record(key + "/group", packing.group);
    spec.record(key + "/scale_dtype", std::string(name_of(packing.scale_dtype)));
  }

  packing.has_zeros = node["zeros"].flag();
  if (packing.has_zeros && !int4) node["zeros"].fail("mxfp4 has no zeros");
  if (packing.has_zeros) spec.record(key + "/zeros", true);
  return packing;
}

std::string_view Packing::name() const { return kFormatNames[static_cast<size_t>(format)]; }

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
