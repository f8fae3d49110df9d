#include <algorithm>
#include <limits>
#include <numeric>

#include <fmt/format.h>

#include "compiler/ops/attention/tiles.hpp"

// The launches of Hopper's kernels: attention_prefill, attention_decode, and attention_merge after them.
namespace jit {
namespace {

constexpr int kL2Bytes = 20 << 20;  // That keys and values can count on.
constexpr int kThreads = 384, kConsumerThreads = 256, kMergeThreads = 256;
constexpr int kMostSms = 144;
constexpr int kMostAdditions = 2048;  // To a sum in the tensor cores.

// What templates/attention/cuda/attention_schedule.cuh knows of a kernel.
struct Division {
  int rows = 0, heads = 1, tokens = 0;
  int fewest_rows = 1, most_rows = std::numeric_limits<int>::max();
  std::string_view cuts;
  int least_tiles = 1, most_parts = kPlannedSms;
  Extent partials;       // How many parts may leave a state.
  int loaders = 1;       // Warps.
  bool streams = false;  // Each key is read once, and need not stay in L2.
  int sums = 0;          // In a consumer's thread.
  int additions = 0;     // That a tile makes to each.

  // In the workspace: each block's scratch memory, with room for eight references, and then the partials.
  i64 scratch_floats() const { return i64{kConsumerThreads} * (sums + 4 * 8); }
  Extent floats(const Attention& op) const {
    constexpr int kHeaderFloats = 16;
    return partials * (kHeaderFloats + heads * rows * (op.values.channels + 4)) + kMostSms * scratch_floats();
  }
  // A thread of the merge takes four channels, and a part at most half of its run's.
  int merge_threads(const Attention& op) const { return heads * rows * op.values.channels / 8; }
  int merge_blocks(const Attention& op) const { return merge_threads(op) >= 2 * kMergeThreads ? 2 : 1; }
};

Division division_of(const Attention& op, const DecodeTile& tile) {
  Division division{.rows = tile.rows,
                    .heads = tile.heads,
                    .tokens = tile.tokens(),
                    .most_rows = tile.rows,
                    .cuts = "equal_shares",
                    .partials = i64{2} * kPlannedSms,
                    .loaders = 2,
                    .streams = true,
                    .sums = tile.sums(op),
                    .additions = tile.warp_slices};
  if (!op.batch_invariant) return division;
  // One long sequence then keeps half of the SMs busy, which is enough for most of the memory's speed.
  const int runs = op.keys.heads / tile.heads;
  division.cuts = "by_length";
  division.least_tiles = 4;
  division.most_parts = std::max(64 / runs, 4);
  division.partials =
      op.table.sequences() * (i64{runs} * division.most_parts) + 1;  // The first has the count.
  return division;
}

Division division_of(const Attention& op, const PrefillTile& tile) {
  return {.rows = tile.rows(),
          .tokens = tile.tokens,
          .fewest_rows = decode_rows(op) + 1,
          .cuts = "long_runs",
          .least_tiles = 2,
          .most_parts = op.batch_invariant ? 1 : kPlannedSms,
          .partials = kPlannedSms,
          .loaders = PrefillTile::widens(op) ? 1 : 4,
          .sums = op.values.channels / (2 * tile.value_split),
          .additions = tile.tokens / kSliceKeys};
}

member::Part describe(const Attention& op, std::string type, const Division& division, Operand memory) {
  Launch part;
  part.constant("kRows", division.rows);
  part.constant("kHeads", division.heads);
  part.constant("kTokens", division.tokens);
  part.constant("kFewestRows", division.fewest_rows);
  part.constant("kMostRows", division.most_rows);
  part.enumerator("kCuts", "Cuts", division.cuts);
  part.constant("kShares", kPlannedSms);
  part.constant("kLeastTiles", division.least_tiles);
  part.constant("kMostParts", division.most_parts);
  part.constant("kTilesInL2", kL2Bytes / (op.key_bytes() * division.heads * division.tokens));
  part.constant("kStreams", division.streams);
  part.constant("kMergeBlocks", division.merge_blocks(op));
  part.constant("kLoaders", division.loaders);
  part.constant("kStretchTiles", kMostAdditions / division.additions);
  part.extent("partial_count", division.partials);
  memory.shape = {kMostSms, division.scratch_floats()};
  memory.strides = dense_strides(memory.shape);
  part.view("scratch", memory);
  return {std::move(type), std::move(part.members)};
}

Launch begin(const Attention& op, const AttentionTiles& tiles, std::string_view kernel) {
  Launch launch = op.begin(template_file("attention", kernel, Target::sm_90a));
  launch.constant("kDecodes", tiles.decode.has_value());
  launch.constant("kPrefills", tiles.prefill.has_value());
  if (tiles.decode)
    launch.add("decode", describe(op, "Decode", division_of(op, *tiles.decode), *op.decode_partials));
  if (tiles.prefill)
    launch.add("prefill", describe(op, "Prefill", division_of(op, *tiles.prefill), *op.prefill_partials));
  return launch;
}

// The bytes of a key that lie together in shared memory.
int span_of(const KvCache& cache) {
  return cache.order == KvCache::Order::plain ? std::gcd(cache.channels * size_of(cache.data.dtype), 128)
                                              : 16;
}

// Its box is one slice, of these heads or of one strip of them. TMA is slow with rows of 16 bytes, so those
// of a shuffled cache are joined.
TensorMap slice_map(std::string name, const KvCache& cache, int heads, bool whole_heads) {
  Operand view = cache.data;
  const int x = cache.shuffle_width(), row = kSliceKeys * x;
  const int across = span_of(cache) / size_of(view.dtype), strips = cache.channels / across;
  if (cache.order == KvCache::Order::plain) {
    view.shape = {view.extent(0), cache.heads, strips, cache.block_size, across};
    view.strides = {view.stride(0), view.stride(2), across, view.stride(1), 1};
    return {std::move(name), view, {1, heads, whole_heads ? strips : 1, kSliceKeys, across}};
  }
  const bool of_keys = cache.order == KvCache::Order::shuffled_k;
  const int rows = of_keys ? 1 : cache.channels / kSliceKeys;
  view.shape[3] = rows;
  view.shape[4] = of_keys ? i64{cache.block_size} * x : row;
  view.strides[3] = row;
  return {std::move(name), view, {1, heads, of_keys ? strips : kSliceKeys / x, rows, row}};
}

// A block for each SM, whatever the lengths: only the device knows how much work there is.
void add_persistent_loader(const Attention& op, Launch& launch, int shared_bytes, int heads,
                           bool whole_heads) {
  launch.work = op.rows() * (i64{8} * kPlannedSms);
  launch.threads = kThreads;
  launch.persistent = true;
  launch.blocks_per_sm = 1;
  launch.shared_bytes = shared_bytes;
  launch.constant("kSharedBytes", shared_bytes);
  const KvCache& values = op.latent ? op.keys : op.values;
  for (const auto& [map, constant, cache] :
       {std::tuple{"key_map", "kKeySpan", &op.keys}, {"value_map", "kValueSpan", &values}}) {
    launch.maps.push_back(slice_map(map, *cache, heads, whole_heads));
    launch.constant(constant, span_of(*cache));
  }
}

// Both products take 16 bits, and FP8 codes are exact in f16.
DType wide_type(const Attention& op) { return op.keys.scale ? DType::f16 : op.keys.data.dtype; }

Launch decode_launch(const Attention& op, const AttentionTiles& tiles, const DecodeTile& tile) {
  Launch launch = begin(op, tiles, "attention_decode");
  launch.has_counter = op.batch_invariant;
  add_persistent_loader(op, launch, tile.shared_bytes(op), tile.heads, true);
  launch.constant("kStages", tile.stages);
  launch.constant("kChannelWarps", tile.channel_warps);
  launch.constant("kWarpSlices", tile.warp_slices);
  // Otherwise it leaves registers for the merge's blocks to start beside it.
  launch.constant("kMovesRegisters", tile.registers(op) > 64);
  launch.add("mma", member::Mma{wide_type(op), wide_type(op)});
  return launch;
}

Launch prefill_launch(const Attention& op, const AttentionTiles& tiles, const PrefillTile& tile) {
  const bool widens = PrefillTile::widens(op);
  Launch launch = begin(op, tiles, "attention_prefill");
  launch.has_counter = true;
  add_persistent_loader(op, launch, tile.shared_bytes(op), 1, widens);
  launch.constant("kStages", tile.stages);
  launch.constant("kCodeStages", tile.code_stages);
  launch.constant("kValueSplit", tile.value_split);
  launch.constant("kOverlaps", tile.overlaps);
  const DType wide = wide_type(op);
  launch.add("multiply_keys", member::Mma{wide, wide, tile.tokens});
  launch.add("multiply_values", member::Mma{wide, wide, op.values.channels / tile.value_split, true, true});
  return launch;
}

Launch merge_launch(const Attention& op, const AttentionTiles& tiles) {
  Launch launch = begin(op, tiles, "attention_merge");
  const Division first = tiles.decode ? division_of(op, *tiles.decode) : division_of(op, *tiles.prefill);
  launch.threads = first.merge_threads(op) > kMergeThreads / 2 ? kMergeThreads : kMergeThreads / 2;
  launch.shared_bytes = 24 * launch.threads;  // A SoftmaxState<4> each.
  launch.constant("kSharedBytes", launch.shared_bytes);
  const int blocks = (tiles.decode ? 2 : 1) * kPlannedSms * first.merge_blocks(op);
  launch.work = ceil_div(op.rows(), Attention::kLargestCount) * blocks;
  return launch;
}

}  // namespace

Extent partial_floats(const Attention& op, const DecodeTile& tile) {
  return division_of(op, tile).floats(op);
}
Extent partial_floats(const Attention& op, const PrefillTile& tile) {
  return division_of(op, tile).floats(op);
}

Plan tiled_plan(const Attention& op, const AttentionTiles& tiles) {
  Plan plan;
  if (tiles.prefill) plan.launches.push_back(prefill_launch(op, tiles, *tiles.prefill));
  if (tiles.decode) plan.launches.push_back(decode_launch(op, tiles, *tiles.decode));
  plan.launches.push_back(merge_launch(op, tiles));
  if (op.keys.block_size < kSliceKeys) {
    plan.slow_because.push_back(
        fmt::format("keys are loaded {} at a time, and a page has {}", kSliceKeys, op.keys.block_size));
  }
  return op.with_cast(std::move(plan), Target::sm_90a, !tiles.prefill);
}

}  // namespace jit
