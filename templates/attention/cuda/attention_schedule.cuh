#pragma once

#include "attention/attention.hpp"
#include "base/cuda/grid.cuh"

// Divides the work of one of Hopper's kernels, on the device and from the lengths alone.
//
// A sequence's query rows are its tokens times the heads of a group. A run is S::kRows of them, for S::kHeads
// KV heads, with all the keys that they reach. A long run is cut into parts, which attention_merge joins. The
// cuts do not depend on the grid, and so neither do the bits.

enum class Cuts {
  equal_shares,  // All runs lie end to end, and an item is one of kShares equal lengths of that.
  long_runs,     // An item is one part. Only runs of at least two such lengths are cut.
  by_length,     // The same, but a run's own length decides, for batch_invariant.
};

// Keys are loaded 16 at a time, from one page. A key's place is its position, with each page padded to a
// multiple of that.
constexpr int kSlice = 16;

template <class K>
struct Places {
  static constexpr u32 kPage = K::Keys::kBlockSize, kPadded = ceil_div(kPage, kSlice) * kSlice;
  static constexpr int kMostKeys = kLongestSequence / kPadded * kPage;  // So that no place overflows.

  KJ_FN static u32 of(u32 position) {
    return kPage == kPadded ? position : position / kPage * kPadded + position % kPage;
  }
  KJ_FN static Range of(Range keys) { return {int(of(keys.begin)), int(of(keys.end))}; }
  KJ_FN static int position(u32 place) {
    return kPage == kPadded ? place : place / kPadded * kPage + place % kPadded;
  }
};

struct Part {
  Sequence sequence;
  int sequence_index, kv_head;
  int first_row, rows;  // Among the sequence's query rows.
  Range reach;          // The places that some row sees, within this part.
  int number, count;    // Among the parts of its run. A count of 0 says that there are no more.
  int partial;          // Where it leaves its state, if the run is cut.

  KJ_FN int first_place() const { return reach.begin / kSlice * kSlice; }

  template <class S>
  KJ_FN int tiles() const {
    return reach.begin < reach.end ? u32(reach.end - first_place() + S::kTokens - 1) / S::kTokens : 0;
  }
};

// In the workspace, one for each part of a cut run. A row's state is its sums, then its reference and total,
// and two floats of padding.
template <class K, class S>
struct Partial {
  Part part;
  int used;  // In the first: how many there are to look at.
  alignas(16) float states[S::kHeads][S::kRows][K::kValueChannels + 4];

  // They follow the blocks' scratch memory.
  KJ_FN static Partial* all(const S& shape) {
    return reinterpret_cast<Partial*>(shape.scratch().at(shape.scratch().shape[0]));
  }

  // A share has two: for the end of one run, and the start of another.
  KJ_FN static int distance(int number) {
    return S::kCuts == Cuts::equal_shares ? greater(2 * number, 1) : number;
  }
};

// For a whole warp.
template <class K, class S>
class Schedule {
 public:
  KJ_FN Schedule(const K& k, const S& shape) : k(k), shape(shape) {
    u64 tiles = 0;
    // Each lane takes neighbours, so that the first round brings the others into L1.
    const int each = (sequence_count(k) + 31) / 32;
#pragma unroll 1
    for (int i = 0; i < each; ++i) {
      const Sequence sequence = sequence_or_none(lane() * each + i);
      tiles += u64(runs_of(sequence)) * tiles_of(sequence);
    }
#pragma unroll
    for (int mask = 16; mask > 0; mask /= 2) tiles += __shfl_xor_sync(kAllLanes, tiles, mask);
    total = lesser<u64>(tiles, ~0U);
    length = greater<u32>(ceil_div(tiles, S::kShares), S::kLeastTiles);
  }

  KJ_FN bool is_empty() const { return total == 0; }

  // Calls visit(part) for each of an item's, and says whether the item exists. Items must come in order.
  KJ_FN bool for_each_part(u32 item, auto visit) {
    Part part;
    const auto visit_and_note = [&] {
      visit(part);
      if (part.count > 1 && lane() == 0) partials()[part.partial].part = part;
    };
    if constexpr (kEqual) {
      const u32 end = lesser<u64>(u64(item + 1) * length, total);
      if (item * length >= end) return false;
      if (lane() == 0) partials()[2 * item].part.count = partials()[2 * item + 1].part.count = 0;
      for (u32 tile = item * length; tile < end; visit_and_note()) tile = find_in_share(item, tile, part);
    } else {
      if (!find_item(item, part)) return false;
      visit_and_note();
    }
    return true;
  }

  // For one block, once an item did not exist.
  KJ_FN void note_partials() const {
    if (lane() == 0) partials()->used = kEqual ? 2 * ((total + length - 1) / length) : cut_items;
  }

 private:
  static constexpr bool kEqual = S::kCuts == Cuts::equal_shares;
  static constexpr u32 kHeadGroups = K::kKvHeads / S::kHeads;
  static_assert(K::kKvHeads % S::kHeads == 0 && (!kEqual || S::kMostRows <= S::kRows));

  KJ_FN auto* partials() const { return Partial<K, S>::all(shape); }
  KJ_FN static int lane() { return threadIdx.x % 32; }

  KJ_FN Sequence sequence_or_none(int index) const {
    Sequence sequence = sequence_at(k, lesser(index, sequence_count(k) - 1));
    if (index >= sequence_count(k)) sequence.rows.end = sequence.rows.begin;
    if (Places<K>::kPage != Places<K>::kPadded) sequence.keys = lesser(sequence.keys, Places<K>::kMostKeys);
    return sequence;
  }

  KJ_FN static u32 rows_of(const Sequence& sequence) {
    return (sequence.rows.end - sequence.rows.begin) * K::kGroup;
  }

  // None, if the other kernel takes the sequence.
  KJ_FN static u32 runs_of(const Sequence& sequence) {
    const u32 rows = rows_of(sequence);
    return rows < S::kFewestRows || rows > S::kMostRows ? 0 : (rows + S::kRows - 1) / S::kRows * kHeadGroups;
  }

  KJ_FN static Part uncut(const Sequence& sequence, u32 first_row, u32 rows) {
    const auto reach_of = [&](u32 row) {
      return keys_in_reach<K>(sequence, sequence.position(sequence.rows.begin + row / K::kGroup));
    };
    const Range keys = {reach_of(first_row).begin, reach_of(first_row + rows - 1).end};
    return {sequence, 0, 0, int(first_row), int(rows), Places<K>::of(keys)};
  }

  // Of its last run, which is the longest. Starting and ending it count as one more.
  KJ_FN static u32 tiles_of(const Sequence& sequence) {
    const u32 rows = rows_of(sequence), last = lesser<u32>(rows, S::kRows);
    return uncut(sequence, rows - last, last).template tiles<S>() + 1;
  }

  KJ_FN u32 parts_of(const Sequence& sequence) const {
    const u32 parts = tiles_of(sequence) / (S::kCuts == Cuts::by_length ? S::kLeastTiles : length);
    return clamp<u32>(parts, 1, S::kMostParts);
  }

  // Items come in two passes over the sequences: the parts of cut runs, and then the whole runs.
  KJ_FN u32 weight_of(const Sequence& sequence) const {
    if constexpr (kEqual) return runs_of(sequence) * tiles_of(sequence);
    const u32 parts = parts_of(sequence);
    return (parts > 1) == (pass == 0) ? runs_of(sequence) * parts : 0;
  }

  // Finds the sequence whose weight covers `offset`, and leaves that relative to it.
  KJ_FN bool find_sequence(u32& offset, Sequence& found, int& index) {
    while (offset >= window_end) {
      window += 32;
      if (!kEqual && window >= sequence_count(k)) {
        if (++pass == 2) return false;
        window = 0, cut_items = window_end;
      }
      own = sequence_or_none(window + lane());
      weight = weight_of(own);
      window_begin = window_end;
      window_end += __reduce_add_sync(kAllLanes, weight);
    }
    const u32 end = window_begin + running_total(weight);
    const int owner = __popc(__ballot_sync(kAllLanes, end <= offset));
    const auto its = [&](auto value) { return __shfl_sync(kAllLanes, value, owner); };
    found = {{its(own.rows.begin), its(own.rows.end)}, its(own.length), its(own.keys)};
    index = window + owner;
    offset -= its(end - weight);
    return true;
  }

  KJ_FN static void keep_tiles(Part& part, u32 first, u32 end) {
    const int start = part.first_place();
    part.reach = {greater<int>(part.reach.begin, start + first * S::kTokens),
                  lesser<int>(part.reach.end, start + end * S::kTokens)};
  }

  // The share's part of the run that holds `tile`. Gives the tile after that run.
  KJ_FN u32 find_in_share(u32 share, u32 tile, Part& part) {
    Sequence sequence;
    int index;
    u32 offset = tile;
    find_sequence(offset, sequence, index);
    const u32 tiles = tiles_of(sequence), start = tile - offset % tiles, first_share = start / length;
    part = uncut(sequence, 0, rows_of(sequence));
    part.sequence_index = index, part.kv_head = offset / tiles * S::kHeads;
    part.number = share - first_share, part.count = (start + tiles - 1) / length - first_share + 1;
    part.partial = 2 * first_share + Partial<K, S>::distance(part.number);
    keep_tiles(part, greater(share * length, start) - start, lesser((share + 1) * length - start, tiles));
    return start + tiles;
  }

  // Within a sequence the longest runs come first, but only for as many heads at a time as L2 holds.
  KJ_FN bool find_item(u32 item, Part& part) {
    Sequence sequence;
    int index;
    u32 offset = item;
    if (is_empty() || !find_sequence(offset, sequence, index)) return false;
    const u32 parts = parts_of(sequence), chunks = runs_of(sequence) / kHeadGroups, run = offset / parts;
    const u32 together = clamp<u32>(S::kTilesInL2 / tiles_of(sequence), 1, kHeadGroups);
    const u32 first_group = run / (together * chunks) * together, rest = run - first_group * chunks;
    const u32 groups = lesser(together, kHeadGroups - first_group);
    const u32 first_row = (chunks - 1 - rest / groups) * S::kRows;
    part = uncut(sequence, first_row, lesser<u32>(rows_of(sequence) - first_row, S::kRows));
    part.sequence_index = index, part.kv_head = (first_group + rest % groups) * S::kHeads;
    part.number = offset % parts, part.count = parts, part.partial = item;
    const u32 tiles = part.tiles<S>();
    keep_tiles(part, tiles * part.number / parts, tiles * (part.number + 1) / parts);
    return true;
  }

  const K& k;
  const S shape;
  u32 total;   // Tiles.
  u32 length;  // Of a share.
  // The window is 32 sequences, one in each lane.
  int window = -32, pass = 0;
  u32 window_begin = 0, window_end = 0, weight = 0, cut_items = 0;
  Sequence own;
};
