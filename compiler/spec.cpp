#include <jit/spec.hpp>

#include <fstream>
#include <sstream>

#include <fmt/format.h>
#include <jit/error.hpp>

#include "compiler/ops/ops.hpp"
#include "compiler/spec/document.hpp"
#include "compiler/spec/listing.hpp"
#include "compiler/spec/reader.hpp"
#include "compiler/spec/undisturbed.hpp"

namespace jit {
namespace {

constexpr size_t kMaxKernels = 10'000;
constexpr size_t kLongListing = 256 << 10;  // Fewer bytes of specs reach none of a document's limits.

Spec read_spec(const Node& root) {
  const Undisturbed scope(Undisturbed::exit);
  Words names;
  for (const OpReader& op : kOps) names.push_back(op.name);
  if (root["kernels"]) root["kernels"].fail("expected one spec here, not a manifest");
  const OpReader& chosen = kOps[root["op"].word(names)];
  SpecReader reader(root, split_list(chosen.keys));
  auto op = chosen.read(reader);
  return std::move(reader).finish(std::string(chosen.name), std::move(op));
}

Manifest read_manifest(const Node& root) {
  std::vector<Node> nodes = {root};
  if (root["kernels"]) {
    root.allow_keys({"kernels"});
    nodes = root["kernels"].items(0, kMaxKernels);
  }
  Manifest manifest;
  for (const Node& node : nodes) {
    try {
      manifest.items.push_back({read_spec(node), node.place()});
    } catch (const InputError& error) {
      manifest.errors.emplace_back(error.what());
    }
  }
  return manifest;
}

// A recording has any length. Its lines are parsed one by one, so that the limits apply to each.
Manifest read_manifest(std::string_view text, const std::string& source) {
  const auto lines = text.size() < kLongListing ? std::nullopt : listing::specs_in(text);
  if (!lines) return read_manifest(Node::parse(text, source));
  Manifest manifest;
  for (size_t index = 0; const std::string_view line : *lines) {
    const std::string place = fmt::format("{}{}$.kernels[{}]", source, source.empty() ? "" : ": ", index++);
    try {
      manifest.items.push_back({read_spec(Node::parse(line, place)), place});
    } catch (const InputError& error) {
      manifest.errors.emplace_back(error.what());
    }
  }
  return manifest;
}

}  // namespace

Spec Spec::parse(std::string_view json) { return read_spec(Node::parse(json)); }
Spec Spec::read(const std::filesystem::path& file) { return read_spec(Node::read(file)); }
Manifest Manifest::parse(std::string_view json) { return read_manifest(json, ""); }

Manifest Manifest::read(const std::filesystem::path& file) {
  std::string text = read_json_text(file);
  if (text.size() > kMaxJsonBytes && text.starts_with(listing::kHead) && is_regular_file(file)) {
    std::ostringstream whole;
    whole << std::ifstream(file, std::ios::binary).rdbuf();
    text = std::move(whole).str();
  }
  return read_manifest(text, file.string());
}

const std::string& Spec::canonical() const { return parsed_->canonical; }
const std::string& Spec::hash() const { return parsed_->hash; }

void check_dim(const Dim& dim, i64 value) {
  if (value < dim.min || value > dim.max) {
    throw InputError(fmt::format("{} is {}: the spec allows {} to {}", dim.name, value, dim.min, dim.max));
  }
  if (dim.multiple_of != 1 && value % dim.multiple_of != 0) {
    throw InputError(
        fmt::format("{} is {}: the spec promises a multiple of {}", dim.name, value, dim.multiple_of));
  }
}

std::vector<i64> dim_values(std::span<const Dim> known, const DimValues& dims) {
  std::vector<i64> values;
  for (const Dim& dim : known) {
    const auto found = dims.find(dim.name);
    if (found == dims.end())
      throw InputError(fmt::format("no value is given for the dimension {}", dim.name));
    check_dim(dim, found->second);
    values.push_back(found->second);
  }
  return values;
}

std::vector<OperandInfo> Spec::operands(const DimValues& dims) const {
  const std::vector<i64> values = dim_values(parsed_->dims, dims);
  std::vector<OperandInfo> infos;
  for (const Operand& operand : parsed_->operands) {
    OperandInfo info{
        operand.name,  operand.dtype, evaluate(operand.shape, values), evaluate(operand.strides, values),
        operand.align, operand.access};
    const i64 span = span_of(info.shape, info.strides);
    if (span > kMaxElements)
      throw InputError(fmt::format("{} would span more than 2^48 elements", operand.name));
    info.bytes = span * size_of(operand.dtype);
    infos.push_back(std::move(info));
  }
  return infos;
}

}  // namespace jit
