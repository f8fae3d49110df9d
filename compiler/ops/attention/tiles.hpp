#pragma once

#include <optional>
#include <string>
#include <vector>

#include "compiler/ops/attention/attention.hpp"

// The constants of Hopper's kernels. templates/attention/cuda/attention_schedule.cuh explains the terms.
namespace jit {

inline constexpr int kSliceKeys = 16;

struct DecodeTile {
  static constexpr int kWarps = 8;
  int rows = 0;           // The most query rows of a sequence that it takes.
  int heads = 1;          // KV heads in a tile.
  int channel_warps = 1;  // That share a head.
  int warp_slices = 1;    // That a warp takes of each tile.
  int stages = 0;

  int tokens() const { return kSliceKeys * warp_slices * kWarps / (heads * channel_warps); }
  int eights() const { return static_cast<int>(ceil_div(rows, 8)); }
  int sums(const Attention& op) const { return eights() * op.values.channels / (4 * channel_warps); }
  int registers(const Attention& op) const;  // For those and the queries.
  int stage_bytes(const Attention& op) const;
  int shared_bytes(const Attention& op) const;
};

struct PrefillTile {
  int value_split = 1;  // Warpgroups that share the rows, and divide the channels.
  int tokens = 0;
  bool overlaps = false;  // A tile's softmax runs under the product of the tile before.
  int stages = 0;
  int code_stages = 1;  // Of that second ring.

  // Whether tiles pass through a second ring, to be widened or reordered.
  static bool widens(const Attention& op) { return op.keys.scale || op.keys.order != KvCache::Order::plain; }
  int rows() const { return 128 / value_split; }
  int shared_bytes(const Attention& op) const;
};

// The kernels of one plan. Each takes the sequences with as many query rows as suit it.
struct AttentionTiles {
  std::optional<DecodeTile> decode;
  std::optional<PrefillTile> prefill;

  std::string name() const;
};

// Why Hopper's kernels cannot run the op, with the remedy. Empty if they can.
std::vector<std::string> tile_obstacles(const Attention& op);

// The most query rows that a sequence may have for the decode kernel to take it; 0 if it takes none.
int decode_rows(const Attention& op);

// For up to this many tokens, the default first.
std::vector<AttentionTiles> offered_tiles(const Attention& op, i64 most_tokens);

// The floats that a kernel keeps in the workspace.
Extent partial_floats(const Attention& op, const DecodeTile& tile);
Extent partial_floats(const Attention& op, const PrefillTile& tile);

Plan tiled_plan(const Attention& op, const AttentionTiles& tiles);

}  // namespace jit
