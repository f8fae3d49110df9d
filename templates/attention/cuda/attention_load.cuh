#pragma once

#include "attention/cuda/attention_schedule.cuh"
#include "base/cuda/counter.cuh"
#include "base/cuda/ring.cuh"

// The producer warps of Hopper's kernels. The first alone follows the schedule, and tells all other warps of
// each part through a ring of its own. They load its keys and values by TMA, a slice at a time. A warp takes
// about 130 cycles to issue a copy, so several take the slices in turn.

constexpr int kPartStages = 4;

struct PartQueue {
  Part parts[kPartStages];
  RingBarriers<kPartStages> ring;

  // For each of the other warps.
  KJ_FN void for_each(auto visit) {
    RingConsumer<kPartStages, Readers::threads> queue(ring);
    for (;; queue.advance()) {
      queue.wait();
      const Part& part = queue.stage().of(parts);  // A copy would take registers that wide heads need.
      if (part.count == 0) return;
      visit(part);
      __syncwarp();  // One lane releases for all, and a visit may end in a divergent loop.
      queue.release(queue.stage());
    }
  }
};

template <class K>
constexpr bool kTokenScales = K::Keys::kScales == Scales::computed || K::Values::kScales == Scales::computed;

// A bit for each key of a tile. One that is not live may have any bits in its codes and its scales.
template <int kTokens>
struct alignas(16) LiveKeys {
  u32 words[ceil_div(kTokens, 32)];

  KJ_FN u16& of(int slice) { return reinterpret_cast<u16*>(words)[slice]; }
  KJ_FN u16 of(int slice) const { return reinterpret_cast<const u16*>(words)[slice]; }
  KJ_FN bool all() const {
    u32 bits = ~0U;
#pragma unroll
    for (const u32 word : words) bits &= word;
    return bits == ~0U;
  }
};

// What comes with a tile.
template <class K, class S>
struct alignas(16) TileNotes {
  LiveKeys<S::kTokens> live;
  alignas(8) float scales[2][kTokenScales<K> ? S::kHeads : 1][kTokenScales<K> ? S::kTokens : 1];  // K's, V's.
};

// A slice of one head as TMA lays it out: strips of kSpan bytes from each key, swizzled. Shuffled keys
// have strips of 16 bytes. Shuffled values instead have 16 bytes of tokens for each channel in turn.
template <int kSpan>
KJ_FN u32 offset_in_slice(u32 key, u32 byte) {
  return byte / kSpan * kSlice * kSpan + swizzled<kSpan>(key * kSpan + byte % kSpan);
}

template <class K, class S>
class TileLoader {
  static constexpr int kSlices = S::kTokens / kSlice;
  static_assert(32 % kSlices == 0);

 public:
  // Warps that divide each slice's copies, where a tile has fewer slices than there are warps. Every warp
  // must arrive at every stage, or the ring could lap it.
  static constexpr u32 kSharers = greater(S::kLoaders / kSlices, 1), kInTurn = S::kLoaders / kSharers;
  static constexpr u32 kArrivals = kSlices * kSharers + (kTokenScales<K> ? 32 : 0);

  // For each of the S::kLoaders warps. Calls fill(loader) for each tile of each of the block's parts.
  KJ_FN static void run(const K& k, const S& shape, PartQueue& queue, u32 warp, auto fill) {
    if (warp == 0) {
      lead(k, shape, queue, fill);
    } else if constexpr (S::kLoaders > 1) {
      queue.for_each([&](const Part& part) { TileLoader(k, part, warp).for_each_tile([] {}, fill); });
    }
  }

  KJ_FN bool takes(u32 copy) const { return copy % kSharers == warp / kInTurn % kSharers; }

  // Fills the ring's next stage. copy(slice, barrier) must bring `bytes` of that slice of the tile.
  template <int kStages>
  KJ_FN void fill(RingProducer<kStages>& ring, TileNotes<K, S> (&notes)[kStages], u32 bytes,
                  auto copy) const {
    ring.acquire();
    const u32 slice = lane() - first_lane;
    if (slice < kSlices && slice % kInTurn == warp % kInTurn) {
      ring.stage_of(notes).live.of(slice) = own.live;
      arrive_expecting(ring.full(), own.live != 0 ? bytes : 0);
      if (own.live != 0) copy(slice, ring.full());
    }
    __syncwarp();
    if (kTokenScales<K> && warp == 0) {
      copy_scales(k.keys(), ring.stage_of(notes).scales[0]);
      copy_scales(k.values(), ring.stage_of(notes).scales[1]);
      arrive_after_copies(ring.full());
    }
    ring.advance();
  }

  // For `copy`. The maps' axes are the blocks, the heads, and three that depend on the cache's order.
  KJ_FN void load_slice(u32 to, bool of_values, int strip, u32 barrier) const {
    constexpr int kInRun = 16 / sizeof(typename K::Keys::Code);
    int at[] = {0, own.token, strip, part.kv_head, int(own.block)};
    if constexpr (K::Keys::kOrder != Order::plain)
      at[0] = of_values ? 0 : own.token * kInRun, at[1] = 0, at[2] = of_values ? own.token / kInRun : 0;
    load_box_at(to, of_values ? k.value_map : k.key_map, at, barrier,
                S::kStreams ? kEvictFirst : kEvictNormal);
  }

 private:
  // Each lane looks up one slice.
  struct Slice {
    decltype(+*K().block_table().data) block;  // Widening it would wait for the load.
    int token;
    u32 live;
  };

  KJ_FN TileLoader(const K& k, const Part& part, u32 warp) : k(k), part(part), warp(warp) {}

  KJ_FN static void lead(const K& k, const S& shape, PartQueue& queue, auto fill) {
    RingProducer<kPartStages> ring(queue.ring);
    const auto post = [&](const Part& part) {
      ring.acquire();
      if (elected()) ring.stage_of(queue.parts) = part, arrive(ring.full());
      ring.advance();
    };
    const auto load = [&](const Part& part) {
      TileLoader(k, part, 0).for_each_tile([&] { post(part); }, fill);
    };
    Schedule<K, S> schedule(k, shape);
    if constexpr (S::kCuts == Cuts::equal_shares) {
      for (u32 item = blockIdx.x; schedule.for_each_part(item, load);) item += gridDim.x;
    } else {
      LaunchCounter<K::kCounterPairs> counter;
      const bool draws = !schedule.is_empty() && lane() == 0;
      if (draws) counter.join(k.counters);
      for (u32 item = blockIdx.x; schedule.for_each_part(item, load);)
        item = gridDim.x + __shfl_sync(kAllLanes, draws ? counter.draw() : 0, 0);
      if (draws) counter.leave(gridDim.x);
    }
    post({});
    if (blockIdx.x == 0) schedule.note_partials();
    if constexpr (kTokenScales<K>) asm volatile("cp.async.wait_all;" ::: "memory");
  }

  KJ_FN static u32 lane() { return threadIdx.x % 32; }

  // Nothing here waits for the table.
  KJ_FN Slice look_up(int place) const {
    const int token = u32(place) % Places<K>::kPadded;
    const int begin = clamp(part.reach.begin - place, 0, kSlice);
    const int end = clamp(lesser<int>(part.reach.end - place, Places<K>::kPage - token), 0, kSlice);
    Slice slice = {-1, token, ((1U << end) - 1) >> begin << begin};
    if (slice.live != 0)
      slice.block = *k.block_table().at(part.sequence_index, u32(place) / Places<K>::kPadded);
    return slice;
  }

  KJ_FN void for_each_tile(auto announce, auto fill) {
    int place = part.first_place() + lane() * kSlice;
    Slice next = look_up(place);
    announce();
    first_lane = 0;
#pragma unroll 1
    for (int left = part.tiles<S>(); left > 0; --left, first_lane = (first_lane + kSlices) % 32) {
      if (first_lane == 0) {
        own = next;
        if (u64(own.block) >= u64(k.keys().cache().shape[0])) own.live = 0;
        next = look_up(place += 32 * kSlice);
      }
      fill(*this);
    }
  }

  template <class P>
  KJ_FN void copy_scales(const P& cache, auto& to) const {
    if constexpr (P::kScales == Scales::computed) {
#pragma unroll
      for (u32 first = 0; first < S::kHeads * S::kTokens; first += 32) {
        const u32 i = first + lane(), head = i % S::kHeads, key = i / S::kHeads;
        const auto its = [&](int value) { return __shfl_sync(kAllLanes, value, first_lane + key / kSlice); };
        const Slot slot = {its(own.block), its(own.token) + int(key % kSlice),
                           bool(its(own.live) >> key % kSlice & 1)};
        if (slot.live && key < S::kTokens)
          copy_async<4>(shared_address(&to[head][key]), scale_at(cache, slot, part.kv_head + head));
      }
    }
  }

  const K& k;
  const Part part;
  const u32 warp;
  Slice own;
  u32 first_lane;  // That has a slice of this tile.
};
