#include <fmt/format.h>
#include <jit/ops.hpp>

#include "compiler/ops/kv/write.hpp"
#include "compiler/spec/norm.hpp"

namespace jit {
namespace {

using Part = KvWrite::Part;

void refuse_without(const SpecReader& spec, std::string_view needed, const Words& keys) {
  for (const std::string_view key : keys) {
    if (spec[key]) spec[key].fail(fmt::format("this needs {}", needed));
  }
}

Operand read_indices(SpecReader& spec, const std::string& name, Shape shape) {
  return spec.operand(
      name, {.dtypes = kIndexTypes, .default_dtype = DType::i64, .shape = shape, .element_aligned = true});
}

std::pair<int, int> read_channels(const Node& node, int channels) {
  const std::vector<Node> ends = node.items(2, 2);
  const i64 begin = ends[0].integer(0, channels - 1);
  return {begin, ends[1].integer(begin + 1, channels)};
}

// Whether the section applies to q as well as to k.
bool reaches_queries(SpecReader& spec, const std::string& section) {
  const bool k_only = spec[section]["k_only"].flag();
  if (k_only && spec["q"]) spec.record(section + "/k_only", true);
  return !k_only && spec["q"];
}

void read_norm(SpecReader& spec, Part& keys, Part& queries) {
  const Node node = spec["norm"];
  node.allow_keys(split_list(NormSpec::kKeys));
  const auto [eps, one_plus] = RmsNorm::read(spec);
  KvWrite::Norm norm{.eps = eps, .one_plus = one_plus, .end = keys.channels};
  if (node["channels"]) std::tie(norm.begin, norm.end) = read_channels(node["channels"], keys.channels);
  if (norm.end - norm.begin != keys.channels)
    spec.record("norm/channels", std::vector<i64>{norm.begin, norm.end});

  const OperandRule weight{.dtypes = kFloatTypes,
                           .default_dtype = keys.in.dtype,
                           .shape = Shape{norm.end - norm.begin},
                           .element_aligned = true};
  norm.weight = spec.operand("k_weight", weight);
  keys.norm = norm;
  if (!reaches_queries(spec, "norm")) return;
  norm.weight = spec.operand("q_weight", weight);
  queries.norm = norm;
}

void read_sections(SpecReader& spec, KvWrite::Rope& rope) {
  const Node node = spec["rope"];
  rope.interleaved = node["interleaved"].flag();
  if (!node["sections"]) {
    if (rope.interleaved) node["interleaved"].fail("this needs sections");
    return;
  }
  const std::vector<Node> counts = node["sections"].items(3, 3);
  std::array<int, 3>& sections = rope.sections.emplace();
  for (size_t axis = 0; axis < 3; ++axis) sections[axis] = static_cast<int>(counts[axis].integer(0, 1 << 20));
  if (sections[0] + sections[1] + sections[2] != rope.pairs)
    node["sections"].fail(fmt::format("they must add up to {}, half the width of cos_sin", rope.pairs));
  spec.record("rope/sections", std::vector<i64>(sections.begin(), sections.end()));
  if (rope.interleaved) spec.record("rope/interleaved", true);
}

void read_rope(SpecReader& spec, Part& keys, Part& queries) {
  const Node node = spec["rope"];
  node.allow_keys(split_list(RopeSpec::kKeys));
  KvWrite::Rope rope{
      .cos_sin = spec.operand("cos_sin", {.dtypes = kFloatTypes, .min_rank = 2, .max_rank = 2}),
      .neox = !node["style"] || node["style"].word({"neox", "gptj"}) == 0};
  spec.record("rope/style", std::string(rope.neox ? "neox" : "gptj"));

  const i64 width = rope.cos_sin.extent(1).constant().value_or(0);
  if (width == 0 || width % 2 != 0 || width > keys.channels) {
    spec["cos_sin"]["shape"].fail(
        fmt::format("its width is the number of rotated channels: an even number from 2 to the head size, {}",
                    keys.channels));
  }
  rope.pairs = static_cast<int>(width / 2);
  if (node["channels"]) {
    const auto [begin, end] = read_channels(node["channels"], keys.channels);
    if (end - begin != width) node["channels"].fail(fmt::format("cos_sin rotates {} channels", width));
    if (begin != 0) spec.record("rope/channels", std::vector<i64>{begin, end});
    rope.begin = begin;
  }
  read_sections(spec, rope);
  const Extent tokens = keys.in.extent(0);
  rope.positions = read_indices(spec, "positions", rope.sections ? Shape{3, tokens} : Shape{tokens});
  keys.rope = rope;
  if (reaches_queries(spec, "rope")) queries.rope = rope;
}

Operand read_input(SpecReader& spec, const std::string& name, const Operand* keys,
                   Access access = Access::read) {
  OperandRule rule{.dtypes = kFloatTypes, .min_rank = 3, .max_rank = 3, .access = access};
  if (keys != nullptr) rule.default_dtype = keys->dtype;
  Operand in = spec.operand(name, rule);
  if (keys != nullptr && in.extent(0) != keys->extent(0))
    spec[name]["shape"].fail("it must have the tokens of k");
  return in;
}

Part cached_part(SpecReader& spec, const Operand& in, const KvCache& cache, bool returned) {
  if (in.extent(1) != cache.heads || in.extent(2) != cache.channels) {
    spec[in.name]["shape"].fail(
        fmt::format("{} holds {} heads of {} channels", cache.data.name, cache.heads, cache.channels));
  }
  Part part{.in = in, .heads = cache.heads, .channels = cache.channels, .cache = cache};
  if (returned) {
    part.out = spec.operand(in.name + "_out",
                            {.dtypes = {cache.data.dtype}, .shape = in.shape, .access = Access::write});
  }
  return part;
}

Part read_queries(SpecReader& spec, const Part& keys, bool in_place) {
  const Operand q = read_input(spec, "q", &keys.in, in_place ? Access::update : Access::read);
  if (q.extent(2) != keys.channels)
    spec["q"]["shape"].fail(fmt::format("k has heads of {} channels", keys.channels));
  if (in_place && spec["q_out"]) spec["q_out"].fail("in_place writes to q instead");
  return {.in = q,
          .heads = fixed_extent(spec["q"], q.extent(1), "number of heads", kMostHeads),
          .channels = keys.channels,
          .out = in_place ? q
                          : spec.operand("q_out",
                                         {.dtypes = {q.dtype}, .shape = q.shape, .access = Access::write})};
}

}  // namespace

std::unique_ptr<Op> read_kv_write(SpecReader& spec) {
  const bool in_place = spec.flag("in_place");
  const bool return_kv = spec.flag("return_kv");
  if (!spec["q"]) refuse_without(spec, "q", in_place ? Words{"in_place"} : Words{"q_out", "q_weight"});
  if (!spec["v"]) refuse_without(spec, "v", {"v_out"});
  if (!spec["norm"]) refuse_without(spec, "norm", {"q_weight", "k_weight"});
  if (!spec["rope"]) refuse_without(spec, "rope", {"cos_sin", "positions"});
  if (!return_kv) refuse_without(spec, R"("return_kv": true)", {"k_out", "v_out"});

  auto op = std::make_unique<KvWrite>();
  const Operand k = read_input(spec, "k", nullptr);
  op->slots = read_indices(spec, "slots", {k.extent(0)});
  const std::vector<KvCache> caches = KvCache::read(spec, static_cast<bool>(spec["v"]), Access::update);
  op->parts = {cached_part(spec, k, caches[0], return_kv)};
  if (spec["v"]) op->parts.push_back(cached_part(spec, read_input(spec, "v", &k), caches[1], return_kv));

  op->divides = spec["scale_rule"] && spec["scale_rule"].word({"reciprocal", "divisor"}) == 1;
  if (op->divides && !caches[0].scale) spec["scale_rule"].fail("only an FP8 cache has scales");
  if (op->divides) spec.record("scale_rule", std::string("divisor"));

  Part queries = spec["q"] ? read_queries(spec, op->parts[0], in_place) : Part();
  if (spec["norm"]) read_norm(spec, op->parts[0], queries);
  if (spec["rope"]) read_rope(spec, op->parts[0], queries);
  if (!queries.norm) refuse_without(spec, "a norm that is not k_only", {"q_weight"});
  if (spec["q"]) op->parts.push_back(std::move(queries));
  op->dims = spec.dims();
  return op;
}

}  // namespace jit
