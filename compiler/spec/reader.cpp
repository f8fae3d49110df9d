#include "compiler/spec/reader.hpp"

#include <algorithm>
#include <bit>
#include <cctype>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "compiler/spec/hash.hpp"

namespace jit {
namespace {

constexpr size_t kLongestName = 64;

bool is_identifier(const std::string& name) {
  const auto is_part = [](unsigned char c) { return c < 128 && (std::isalnum(c) != 0 || c == '_'); };
  return !name.empty() && name.size() <= kLongestName && std::ranges::all_of(name, is_part) &&
         std::isdigit(name[0]) == 0;
}

Dim read_dim(const std::string& name, const Node& bounds) {
  Dim dim{.name = name};
  if (bounds.is_array()) {
    const auto ends = bounds.items(2, 2);
    dim.min = ends[0].integer(0, kMaxElements);
    dim.max = ends[1].integer(dim.min, kMaxElements);
  } else if (bounds) {
    if (!bounds.is_object()) bounds.fail("expected [min, max], or an object with min, max and multiple_of");
    bounds.allow_keys({"min", "max", "multiple_of"});
    dim.min = bounds["min"].integer_or(0, 0, kMaxElements);
    dim.max = bounds["max"].integer_or(kMaxElements, dim.min, kMaxElements);
    dim.multiple_of = bounds["multiple_of"].integer_or(1, 1, 1 << 30);
    if (round_up(dim.min, dim.multiple_of) > dim.max) bounds.fail("no multiple lies within the bounds");
  }
  return dim;
}

int read_align(const Node& node, int fallback, DType dtype) {
  const auto align = static_cast<int>(node.integer_or(fallback, size_of(dtype), 4096));
  if (!std::has_single_bit(static_cast<unsigned>(align))) node.fail("expected a power of two");
  return align;
}

}  // namespace

DType read_dtype(const Node& node, const DTypes& allowed) {
  std::string_view typed = node.is_string() ? std::string_view(node.string()) : "";
  if (const size_t dot = typed.find('.'); find_word(typed.substr(0, dot), {"torch"}))
    typed.remove_prefix(dot + 1);
  Words names;
  for (const DType dtype : allowed) {
    if (find_word(typed, {info_of(dtype).torch_name})) return dtype;
    names.push_back(name_of(dtype));
  }
  return allowed[node.word(names)];
}

void check_name(const Node& place, const std::string& name) {
  if (!is_identifier(name))
    place.fail(
        fmt::format("a name has up to {} letters, digits and '_', and begins with no digit", kLongestName));
}

int fixed_extent(const Node& operand, const Extent& extent, std::string_view what, int max) {
  const i64 value = extent.constant().value_or(0);
  if (value < 1 || value > max)
    operand["shape"].fail(fmt::format("the {} must be a number from 1 to {}", what, max));
  return static_cast<int>(value);
}

SpecReader::SpecReader(Node root, Words keys) : root_(std::move(root)), keys_(std::move(keys)) {
  keys_.emplace_back("op");
  root_.allow_keys(keys_);
}

Node SpecReader::operator[](std::string_view key) const {
  const auto found = aliases_.find(key);
  return found != aliases_.end() ? found->second.node : root_[key];
}

bool SpecReader::is_key(std::string_view name) const {
  return std::ranges::count(keys_, name) != 0 || aliases_.contains(name);
}

void SpecReader::alias(const std::string& name, const Node& node, const std::string& path) {
  aliases_[name] = {node, path};
}

bool SpecReader::flag(const std::string& key) {
  const bool value = root_[key].flag();
  if (value) record(key, true);
  return value;
}

Extent SpecReader::read_name(const Node& entry) {
  const std::string& name = entry.string();
  if (!is_identifier(name)) {
    entry.fail(fmt::format("expected a number without quotes, or a name of up to {} letters, digits and '_'",
                           kLongestName));
  }
  const auto index = std::ranges::find(dims_, name, &Dim::name) - dims_.begin();
  if (index == std::ssize(dims_)) {
    if (dims_.size() == kMaxDims) entry.fail(fmt::format("a spec has at most {} names", kMaxDims));
    dims_.push_back(read_dim(name, root_["dims"][name]));
  }
  return Extent::dim(static_cast<int>(index));
}

Shape SpecReader::read_extents(const Node& list, size_t min_count, size_t max_count) {
  Shape extents;
  for (const Node& entry : list.items(min_count, max_count)) {
    extents.push_back(entry.is_string() ? read_name(entry) : entry.integer(0, kMaxElements));
  }
  return extents;
}

Operand SpecReader::operand(const std::string& name, const OperandRule& rule) {
  const Node node = rule.within.empty() ? (*this)[name] : root_[rule.within][name];
  const std::string path = rule.within.empty() ? name : rule.within + '/' + name;
  if (operands_.size() == kMaxOperands)
    node.fail(fmt::format("a spec has at most {} operands", kMaxOperands));
  if (!node && !rule.shape) node.fail("this operand is required, with its dtype and shape");
  Words keys = {"dtype", "shape", "strides", "align"};
  keys.insert(keys.end(), rule.other_keys.begin(), rule.other_keys.end());
  node.allow_keys(keys);

  Operand operand{.name = name, .index = static_cast<int>(operands_.size()), .access = rule.access};
  const auto default_dtype = rule.dtypes.size() == 1 ? rule.dtypes[0] : rule.default_dtype;
  operand.dtype = !node["dtype"] && default_dtype ? *default_dtype : read_dtype(node["dtype"], rule.dtypes);
  if (operand.dtype != default_dtype) record(path + "/dtype", std::string(name_of(operand.dtype)));

  if (rule.shape) {
    operand.shape = *rule.shape;
    if (node["shape"] && read_extents(node["shape"], 0, 8) != operand.shape) {
      node["shape"].fail(
          fmt::format("the rest of the spec makes it [{}]; it may be left out", text(operand.shape, dims_)));
    }
  } else {
    operand.shape = shapes_[path + "/shape"] = read_extents(node["shape"], rule.min_rank, rule.max_rank);
  }

  const Shape dense = dense_strides(operand.shape);
  operand.strides = rule.implied_strides ? rule.implied_strides(operand) : dense;
  if (node["strides"]) {
    const Shape given = read_extents(node["strides"], dense.size(), dense.size());
    if (rule.implied_strides && given != operand.strides) {
      node["strides"].fail(
          fmt::format("the layout makes them [{}]; give one or the other", text(operand.strides, dims_)));
    }
    operand.strides = given;
  }
  if (operand.strides != dense) shapes_[path + "/strides"] = operand.strides;

  const int default_align = rule.element_aligned ? size_of(operand.dtype) : 16;
  operand.align = read_align(node["align"], default_align, operand.dtype);
  if (operand.align != default_align) record(path + "/align", i64{operand.align});

  check_layout(node, operand);
  return operands_.emplace_back(std::move(operand));
}

std::optional<Operand> SpecReader::optional_operand(const std::string& name, const OperandRule& rule) {
  if (!(*this)[name]) return std::nullopt;
  named_operands_.push_back(name);
  return operand(name, rule);
}

Operand SpecReader::temporary(std::string name, DType dtype, const Shape& shape) {
  const size_t index = operands_.size() + temporaries_++;
  if (index >= kMaxOperands)
    root_.fail(fmt::format("a spec has at most {} operands and temporaries", kMaxOperands));
  return {std::move(name), static_cast<int>(index), dtype, shape, dense_strides(shape), 16, Access::update};
}

// As far as constants tell: named extents are tried at 2 or their bound, and launches check the rest.
void SpecReader::check_layout(const Node& node, const Operand& operand) const {
  std::vector<i64> small;
  small.reserve(dims_.size());
  for (const Dim& dim : dims_) small.push_back(std::clamp<i64>(2, dim.min, dim.max));
  std::vector<i64> shape;
  std::vector<i64> strides;
  for (int axis = 0; axis < operand.rank(); ++axis) {
    if (const auto stride = operand.strides[axis].constant()) {
      shape.push_back(operand.shape[axis].evaluate(small));
      strides.push_back(*stride);
    }
  }
  const auto largest = [](const std::vector<i64>& values) {
    return values.empty() ? 0 : std::ranges::max(values);
  };
  const i64 elements = product(operand.shape).evaluate(small);
  if (std::max({elements, span_of(shape, strides), largest(shape), largest(strides)}) > kMaxElements) {
    node.fail("a tensor spans at most 2^48 elements");
  }
  // The axis that makes a tensor empty may be one that is left out of `shape`.
  if (operand.access != Access::read && elements != 0 && may_overlap(shape, strides)) {
    node["strides"].fail(
        fmt::format("elements of an output of shape [{}] would overlap", text(operand.shape, dims_)));
  }
}

void SpecReader::limit(const Node& place, const Extent& extent, i64 max) {
  const auto dim = extent.as_dim();
  if (dim) limits_[*dim] = std::min(max, limits_.try_emplace(*dim, max).first->second);
  if ((dim ? dims_[*dim].min : extent.constant().value_or(0)) > max) {
    place.fail(fmt::format("an extent here is at most {}", max));
  }
}

std::string SpecReader::canonical(bool anonymous) const {
  using nlohmann::json;
  json root;
  const auto at = [&](const std::string& path) -> json& {
    const auto alias = aliases_.find(path.substr(0, path.find('/')));
    const bool nested = alias != aliases_.end();
    return root[json::json_pointer("/" +
                                   (nested ? alias->second.path + path.substr(alias->first.size()) : path))];
  };
  const auto name = [&](size_t dim) { return anonymous ? fmt::format("d{}", dim) : dims_[dim].name; };

  for (const std::string& operand : named_operands_) at(operand) = json::object();
  for (const auto& [path, value] : values_) {
    json& slot = at(path);
    std::visit([&](const auto& held) { slot = held; }, value);
    // Through its shortest text, or 1e-12f would show as 9.99999996e-13.
    if (const auto* number = std::get_if<float>(&value)) slot = json::parse(fmt::format("{}", *number));
  }
  for (const auto& [path, shape] : shapes_) {
    json& list = at(path) = json::array();
    for (const Extent& extent : shape) {
      const auto dim = extent.as_dim();
      list.push_back(dim ? json(name(*dim)) : json(extent.constant().value()));
    }
  }
  for (size_t i = 0; i < dims_.size(); ++i) {
    if (dims_[i].multiple_of != 1) root["dims"][name(i)]["multiple_of"] = dims_[i].multiple_of;
    if (!anonymous && dims_[i].min != 0) root["dims"][name(i)]["min"] = dims_[i].min;
    if (!anonymous && dims_[i].max != kMaxElements) root["dims"][name(i)]["max"] = dims_[i].max;
  }
  return root.dump();
}

Spec SpecReader::finish(std::string op_name, std::shared_ptr<const Op> op) && {
  Words names;
  for (const Dim& dim : dims_) names.push_back(dim.name);
  for (const std::string& key : root_["dims"].keys()) {
    if (std::ranges::count(names, key) == 0) {
      root_["dims"][key].fail("no shape or stride has this name; " + suggest(key, names));
    }
  }
  record("op", op_name);

  auto parsed = std::make_shared<Spec::Parsed>();
  parsed->canonical = canonical(false);
  parsed->canonical_hash = std::hash<std::string>()(parsed->canonical);
  parsed->hash = hash_of({canonical(true)});
  for (const auto& [dim, max] : limits_) dims_[dim].max = std::min(dims_[dim].max, max);
  parsed->op_name = std::move(op_name);
  parsed->op = std::move(op);
  parsed->operands = std::move(operands_);
  parsed->dims = std::move(dims_);
  return Spec(std::move(parsed));
}

}  // namespace jit
