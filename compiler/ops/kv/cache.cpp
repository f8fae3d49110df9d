#include "compiler/ops/kv/cache.hpp"

#include <limits>

#include <fmt/format.h>

namespace jit {
namespace {

using Order = KvCache::Order;
using ScalePer = KvCache::ScalePer;

enum class Layout : std::uint8_t { kv_first, blocks_first, packed, hnd };

const Words kLayouts = {"kv_first", "blocks_first", "packed", "hnd"};
const Words kScalePers = {"tensor", "head", "token_head"};

constexpr int kMostChannels = 2048;          // A warp holds a head in registers.
constexpr int kMostShuffledChannels = 1024;  // And x tokens of it in shared memory.
constexpr int kLargestBlock = 1 << 30;

void measure_plain(const Node& node, KvCache& cache) {
  const Operand& data = cache.data;
  if (data.rank() == 4) cache.block_size = fixed_extent(node, data.extent(1), "block size", kLargestBlock);
  cache.heads = fixed_extent(node, data.extent(-2), "number of heads", kMostHeads);
  cache.channels = fixed_extent(node, data.extent(-1), "head size", kMostChannels);
}

void measure_shuffled(const Node& node, KvCache& cache) {
  const Operand& data = cache.data;
  const bool keys = cache.order == Order::shuffled_k;
  const int x = cache.shuffle_width();
  if (data.rank() != 5 || data.extent(4) != x) {
    node["shape"].fail(fmt::format("shuffle needs [blocks, heads, {}, x], with x = {} for {}",
                                   keys ? "D/x, B" : "B/x, D", x, name_of(data.dtype)));
  }
  cache.heads = fixed_extent(node, data.extent(1), "number of heads", kMostHeads);
  cache.channels =
      fixed_extent(node, keys ? data.extent(2) * x : data.extent(3), "head size", kMostShuffledChannels);
  cache.block_size =
      fixed_extent(node, keys ? data.extent(3) : data.extent(2) * x, "block size", kLargestBlock);
}

// K's strides can depend on V's head size, which is needed before v_cache is read.
int peek_value_channels(const SpecReader& spec) {
  if (!spec["v_cache"]) spec["v_cache"].fail("v needs it, with its shape");
  const std::vector<Node> shape = spec["v_cache"]["shape"].items(3, 5);
  return static_cast<int>(shape[shape.size() == 3 ? 2 : 3].integer(1, kMostChannels));
}

// `both` is the sum of K's and V's head sizes, for the layouts that interleave the two.
Shape strides_of(const Node& node, const KvCache& cache, i64 both) {
  const auto layout = static_cast<Layout>(node.word(kLayouts));
  if (cache.data.rank() == 3) node.fail("a layout needs a paged cache, [blocks, B, heads, D]");
  const i64 rows = i64{cache.block_size} * cache.heads;
  if (layout == Layout::packed || layout == Layout::hnd) {
    if (cache.order != Order::plain) node.fail("shuffle needs kv_first or blocks_first");
    const i64 pitch = layout == Layout::packed ? both : cache.channels;
    return {rows * pitch, pitch, cache.block_size * pitch, 1};
  }
  Shape strides = dense_strides(cache.data.shape);
  if (layout == Layout::blocks_first) strides[0] = rows * both;
  return strides;
}

void read_scale(SpecReader& spec, const std::string& name, KvCache& cache) {
  if (size_of(cache.data.dtype) != 1) {
    if (spec[name]) spec[name].fail("only an FP8 cache has scales");
    return;
  }
  cache.scale_per = spec[name]["per"].word_or(ScalePer::tensor, kScalePers);
  if (cache.scale_per != ScalePer::tensor)
    spec.record(name + "/per", std::string(kScalePers[static_cast<size_t>(cache.scale_per)]));
  Shape shape = {cache.scale_per == ScalePer::tensor ? 1 : cache.heads};
  const bool beside_cache = cache.scale_per == ScalePer::token_head;
  if (beside_cache && cache.data.rank() > 3) shape.insert(shape.begin(), cache.block_size);
  if (beside_cache) shape.insert(shape.begin(), cache.data.extent(0));
  cache.scale = spec.operand(name, {.dtypes = {DType::f32},
                                    .shape = shape,
                                    .access = beside_cache ? cache.data.access : Access::read,
                                    .element_aligned = true,
                                    .other_keys = {"per"}});
}

void check_pair(const Node& node, const KvCache& keys, const KvCache& values) {
  if (keys.order == Order::shuffled_k && keys.block_size % keys.shuffle_width() != 0) {
    node["shape"].fail(fmt::format("shuffle needs a block size that {} divides, and k_cache has {}",
                                   keys.shuffle_width(), keys.block_size));
  }
  if (values.data.rank() != keys.data.rank() || values.data.extent(0) != keys.data.extent(0) ||
      values.block_size != keys.block_size || values.heads != keys.heads) {
    node["shape"].fail("v_cache must have the blocks, block size and heads of k_cache");
  }
}

}  // namespace

std::vector<KvCache> KvCache::read(SpecReader& spec, bool with_values, Access access) {
  const bool shuffle = spec.flag("shuffle");
  const i64 padding_slot = spec["padding_slot"].integer_or(-1, -1, std::numeric_limits<int>::max());
  if (padding_slot >= 0) spec.record("padding_slot", padding_slot);
  for (const char* key : {"v_cache", "v_scale"}) {
    if (!with_values && spec[key]) spec[key].fail("this needs v");
  }

  std::vector<KvCache> caches;
  for (const std::string name : {"k", "v"}) {
    if (name == "v" && !with_values) break;
    const Node node = spec[name + "_cache"];
    KvCache cache{.order = !shuffle      ? Order::plain
                           : name == "k" ? Order::shuffled_k
                                         : Order::shuffled_v,
                  .padding_slot = padding_slot};
    const auto measure = [&](const Operand& data) {
      cache.data = data;
      if (!shuffle && data.rank() == 5) node["shape"].fail(R"(five dimensions need "shuffle": true)");
      shuffle ? measure_shuffled(node, cache) : measure_plain(node, cache);
      if (!caches.empty()) check_pair(node, caches[0], cache);
    };
    OperandRule rule{.dtypes = caches.empty() ? DTypes{DType::bf16, DType::f16, DType::e4m3, DType::e5m2}
                                              : DTypes{caches[0].data.dtype},
                     .min_rank = 3,
                     .max_rank = 5,
                     .access = access,
                     .other_keys = {"layout"}};
    if (node["layout"]) {
      rule.implied_strides = [&](const Operand& data) {
        measure(data);
        const int other = !caches.empty() ? caches[0].channels
                          : with_values   ? peek_value_channels(spec)
                                          : cache.channels;
        return strides_of(node["layout"], cache, cache.channels + other);
      };
    }
    measure(spec.operand(name + "_cache", rule));
    read_scale(spec, name + "_scale", cache);
    caches.push_back(std::move(cache));
  }
  return caches;
}

int KvCache::aligned_channels(std::span<const Dim> dims) const {
  return order == Order::shuffled_v ? 1 : data.aligned_elements(dims);
}

void KvCache::describe(Launch& part) const {
  constexpr std::string_view kOrders[] = {"plain", "shuffled_k", "shuffled_v"};
  const bool unpaged = data.rank() == 3;
  const bool computed = scale_per == ScalePer::token_head;
  part.type("Code", data.dtype);
  part.enumerator("kOrder", "Order", kOrders[static_cast<size_t>(order)]);
  part.enumerator("kScales", "Scales", !scale ? "none" : computed ? "computed" : "given");
  part.constant("kBlockSize", block_size);
  part.constant("kPaddingSlot", padding_slot);
  part.view("cache", unpaged ? data.with_axis(1) : data);
  if (!scale) return;
  Operand scales = computed && unpaged ? scale->with_axis(1) : scale->with_rank(3);
  if (scale_per == ScalePer::tensor) scales.strides[2] = 0;
  part.view("scale", scales);
}

BlockTable BlockTable::read(SpecReader& spec) {
  BlockTable table;
  table.blocks = spec.operand("block_table", {.dtypes = kIndexTypes,
                                              .default_dtype = DType::i32,
                                              .min_rank = 2,
                                              .max_rank = 2,
                                              .element_aligned = true});
  table.lengths = spec.operand("seq_lens", table.list_rule(table.sequences()));
  return table;
}

OperandRule BlockTable::list_rule(const Extent& count) const {
  return {
      .dtypes = kIndexTypes, .default_dtype = blocks.dtype, .shape = Shape{count}, .element_aligned = true};
}

}  // namespace jit
