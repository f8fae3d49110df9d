#include <algorithm>
#include <numeric>

#include <fmt/format.h>

#include "compiler/ops/kv/cache.hpp"
#include "compiler/plan/op.hpp"

namespace jit {
namespace {

struct KvGather final : Op {
  std::vector<KvCache> caches;
  std::vector<Operand> outs;     // One for each cache.
  std::vector<Operand> indices;  // What `lookup` reads.
  std::string_view lookup;       // An enumerator of templates/kv/kv_gather.hpp.
  std::vector<Dim> dims;

  Extent rows() const override { return product(std::span(outs[0].shape).first(outs[0].rank() - 2)); }
  std::vector<i64> row_limits(Target /*target*/) const override { return {}; }

  std::vector<Candidate> candidates(Target target, RowRange /*rows*/) const override {
    if (target == Target::cpu) return {{"rows", 0, [this] { return Plan{.launches = {launch(true, 1)}}; }}};
    std::vector<Candidate> candidates;
    for (const int held : {4, 8, 2, 1}) {
      if (held >= 2 * caches[0].heads) continue;
      candidates.push_back(
          {fmt::format("held={}", held), 0, [=, this] { return Plan{.launches = {launch(false, held)}}; }});
    }
    return candidates;
  }

  Launch launch(bool cpu, int held) const {
    Launch launch{.file = cpu ? "kv/cpu/kv_gather.hpp" : "kv/cuda/kv_gather.cuh", .threads = cpu ? 1 : 256};
    const int together = caches[0].order == KvCache::Order::plain ? 1 : caches[0].shuffle_width();
    i64 packs = 0;
    for (size_t i = 0; i < caches.size(); ++i) {
      const KvCache& cache = caches[i];
      packs = std::max(packs, ceil_div(cache.channels, kPack));
      Launch part;
      cache.describe(part);
      part.type("Out", outs[i].dtype);
      part.constant("kHeads", cache.heads);
      part.constant("kChannels", cache.channels);
      part.constant("kHeld", held);
      part.constant("kTogether", together);
      part.constant("kCacheWidth", std::gcd(cache.aligned_channels(dims), std::gcd(cache.channels, kPack)));
      part.constant("kOutWidth", outs[i].vector_width(dims));
      part.view("out", outs[i].with_rank(4));
      launch.add(i == 0 ? "keys" : "values", member::Part{i == 0 ? "Keys" : "Values", part.members});
    }
    // For each cache; the one with the smaller heads leaves some idle.
    const Extent items =
        ceil_div(round_up(rows(), together) * (packs * ceil_div(caches[0].heads, held)), launch.threads);
    launch.work = cpu ? rows() : items * std::ssize(caches);
    launch.enumerator("kLookup", "Lookup", lookup);
    launch.constant("kHasValues", caches.size() > 1);
    launch.extent("rows", rows());
    launch.extent("items", items);
    for (const Operand& operand : indices) launch.view(operand.name, operand);
    return launch;
  }
};

// `rows` is the shape of k without its heads and channels.
void read_lookup(SpecReader& spec, const Shape& rows, KvGather& op) {
  if (!spec["block_table"]) {
    for (const char* key : {"seq_lens", "seq_starts"}) {
      if (spec[key]) spec[key].fail("this needs block_table");
    }
    if (rows.size() != 1) spec["k"]["shape"].fail("with slots, k is [tokens, heads, D]");
    op.lookup = "slots";
    op.indices = {spec.operand(
        "slots",
        {.dtypes = kIndexTypes, .default_dtype = DType::i64, .shape = rows, .element_aligned = true})};
    return;
  }
  if (spec["slots"]) spec["slots"].fail("give either slots or block_table");
  const BlockTable table = BlockTable::read(spec);
  op.indices = {table.blocks, table.lengths};
  if (rows.size() == 1) {
    op.lookup = "packed_sequences";
    op.indices.push_back(spec.operand("seq_starts", table.list_rule(table.sequences())));
    return;
  }
  op.lookup = "padded_sequences";
  if (spec["seq_starts"]) spec["seq_starts"].fail("this needs a packed k, [tokens, heads, D]");
  if (rows[0] != table.sequences()) spec["k"]["shape"].fail("it must have the sequences of block_table");
}

}  // namespace

std::unique_ptr<Op> read_kv_gather(SpecReader& spec) {
  auto op = std::make_unique<KvGather>();
  const Operand k =
      spec.operand("k", {.dtypes = kFloatTypes, .min_rank = 3, .max_rank = 4, .access = Access::write});
  op->caches = KvCache::read(spec, spec["v"] || spec["v_cache"], Access::read);
  const KvCache& cache = op->caches[0];
  if (k.extent(-2) != cache.heads || k.extent(-1) != cache.channels)
    spec["k"]["shape"].fail(
        fmt::format("k_cache holds {} heads of {} channels", cache.heads, cache.channels));
  op->outs = {k};
  if (op->caches.size() > 1) {
    Shape shape = k.shape;
    shape.back() = op->caches[1].channels;
    op->outs.push_back(spec.operand(
        "v", {.dtypes = kFloatTypes, .default_dtype = k.dtype, .shape = shape, .access = Access::write}));
  }
  read_lookup(spec, Shape(k.shape.begin(), k.shape.end() - 2), *op);
  op->dims = spec.dims();
  return op;
}

}  // namespace jit
