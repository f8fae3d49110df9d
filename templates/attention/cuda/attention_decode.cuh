#pragma once

#include "attention/cuda/attention_decode_products.cuh"

// Attention for sequences with few query rows, at the speed of memory. The keys are the tensor cores' 16-row
// operand and the query rows their 8-column one, so that little of a product is padding. It uses mma.sync:
// FP8 codes pass through registers anyway, to be widened, and each warp can then keep a softmax of its own.
//
// Of a tile, a warp takes K::kWarpSlices slices of one head. Where the registers would not hold a whole head,
// K::kChannelWarps share it, and add up their logits.

constexpr int kDecodeWarps = 8, kQueryWarps = 2, kDecodeLoaders = 2;

template <class K>
struct DecodeShared {
  using S = typename K::Decode;
  using Code = typename K::Keys::Code;
  static constexpr int kSlices = S::kTokens / kSlice, kStates = kSlices / K::kWarpSlices,
                       kTeam = K::kChannelWarps;
  static constexpr u32 kKeyBytes = kSlice * K::kChannels * sizeof(Code);
  static constexpr u32 kValueBytes = K::kLatent ? 0 : kSlice * K::kValueChannels * sizeof(Code);
  static_assert(kStates * S::kHeads * kTeam == kDecodeWarps && K::kWarpSlices <= 2);
  static_assert(K::kLatent || kSlices * S::kHeads * kKeyBytes % 1024 == 0, "TMA swizzles by the address");

  // Each slice's heads in turn: of the keys, and then of the values.
  u8 tiles[K::kStages][kSlices * S::kHeads * (kKeyBytes + kValueBytes)];
  float states[kStates][S::kHeads][S::kRows][K::kValueChannels + 4];  // As in Partial.
  TeamSum<kDecodeWarps / kTeam, kTeam, 32, K::kWarpSlices * SliceProducts<K>::kLogits> team_sum;
  // The next part's. The rows' pitch keeps the lanes that read them in different banks.
  struct alignas(16) {
    Wide<K> rows[S::kHeads][S::kRows][K::kChannels + 16 / sizeof(Code)];
    float factors[S::kHeads][S::kRows], value_scales[S::kHeads];
  } queries[1];
  TileNotes<K, S> notes[K::kStages];
  RingBarriers<K::kStages> ring;
  RingBarriers<1> query_ring;
  PartQueue queue;

  KJ_FN static u32 keys_at(u32 slice, u32 head) { return (slice * S::kHeads + head) * kKeyBytes; }
  KJ_FN static u32 values_at(u32 slice, u32 head) {
    return K::kLatent ? keys_at(slice, head) : keys_at(kSlices, 0) + (slice * S::kHeads + head) * kValueBytes;
  }
};

// Two more warps make each part's queries ready while the others still work on the part before.
template <class K>
KJ_FN void stage_queries(const K& k, DecodeShared<K>& shared, u32 warp) {
  using S = typename K::Decode;
  RingProducer<1> ring(shared.query_ring);
  shared.queue.for_each([&](const Part& part) {
    auto& staged = ring.stage_of(shared.queries);
    ring.acquire();
#pragma unroll 1
    for (u32 first = 8 * warp; first < S::kHeads * S::kRows; first += 8 * kQueryWarps) {
      const u32 index = lesser<u32>(first + threadIdx.x % 32 / 4, S::kHeads * S::kRows - 1);
      const u32 head = index / S::kRows, row = index % S::kRows, kv_head = part.kv_head + head;
      const float key_scale = head_scale(k.keys(), kv_head), value_scale = head_scale(k.values(), kv_head);
      QueryPacks<K> packs;
      packs.load(k, QueryRow<K>(part, kv_head, row));
      staged.factors[head][row] = packs.stage(key_scale, [&](int pack, uint4 words) {
        reinterpret_cast<uint4*>(&staged.rows[head][row][packs.channel(0)])[4 * pack] = words;
      });
      if (row == 0) staged.value_scales[head] = value_scale;
    }
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive(ring.full());
    ring.advance();
  });
}

template <class K>
class DecodeWarp {
  using Shared = DecodeShared<K>;
  using S = typename K::Decode;
  using Products = SliceProducts<K>;
  static constexpr int kTeam = Shared::kTeam, kOwn = K::kWarpSlices, kOwnKeys = kOwn * kSlice;
  static constexpr int kRows = 2 * Products::kEights, kLogits = kOwn * Products::kLogits;  // In a thread.
  using Softmax = RunningSoftmax<kRows, 0b11100>;
  using Sums = float[Products::kSums];

 public:
  KJ_FN DecodeWarp(const K& k, Shared& shared, u32 warp)
      : k(k),
        shared(shared),
        ring(shared.ring),
        query_ring(shared.query_ring),
        warp(warp % kDecodeWarps),
        products(warp % kTeam) {}

  KJ_FN void attend(const Part& part) {
    const float value_scale = take_queries(part);
    Softmax softmax;
    Sums sums;
    // From these places on, all the warp's keys lie within every row's reach.
    const auto reach_of = [&](int token) {
      return Places<K>::of(keys_in_reach<K>(part.sequence, part.sequence.position(token)));
    };
    const Range inner = {reach_of(part.sequence.rows.end - 1).begin,
                         reach_of(part.sequence.rows.begin).end - kOwnKeys + 1};
    int place = part.first_place() + first_slice() * kSlice;
    softmax.add_in_stretches(k.decode(), part.tiles<S>(), sums, row_of, [&](int tiles) {
#pragma unroll 1
      for (; tiles > 0; --tiles, place += S::kTokens, ring.advance()) {
        ring.wait();
        add_tile(part, place, !K::kHasStarts || inner.holds(place), softmax, sums);
        ring.release(ring.stage());
      }
    });
    sync_threads(1, 32 * kDecodeWarps);  // The last part's states have been read.
    leave_state(softmax, sums, value_scale);
    sync_threads(1, 32 * kDecodeWarps);
    store(part);
  }

 private:
  KJ_FN static u32 lane() { return threadIdx.x % 32; }
  KJ_FN u32 head() const { return warp / kTeam % S::kHeads; }
  KJ_FN u32 first_slice() const { return warp / kTeam / S::kHeads * kOwn; }
  // Of the i-th logit or sum: which of the thread's rows it is in. Of a logit: which of the warp's keys it
  // is.
  KJ_FN static int row_of(int i) { return i % Products::kLogits / 4 * 2 + i % 2; }
  KJ_FN static int key_of(int i) {
    return i / Products::kLogits * kSlice + Products::key_of(lane() / 4 + i / 2 % 2 * 8);
  }
  KJ_FN static int row_in_part(int row) { return row / 2 * 8 + lane() % 4 * 2 + row % 2; }

  // Gives the values' scale.
  KJ_FN float take_queries(const Part& part) {
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      rows[i].open(k, part, QueryRow<K>(part, part.kv_head + head(), row_in_part(i)));
    query_ring.wait();
    const auto& staged = query_ring.stage().of(shared.queries);
#pragma unroll
    for (int eight = 0; eight < Products::kEights; ++eight)
      products.take_queries(eight, staged.rows[head()][lesser<int>(8 * eight + lane() / 4, S::kRows - 1)]);
#pragma unroll
    for (int i = 0; i < kRows; ++i) factors[i] = staged.factors[head()][lesser(row_in_part(i), S::kRows - 1)];
    const float value_scale = staged.value_scales[head()];
    query_ring.release(query_ring.stage());
    query_ring.advance();
    return value_scale;
  }

  KJ_FN void add_tile(const Part& part, int place, bool within_reach, Softmax& softmax, Sums& sums) {
    const u32 tile = shared_address(ring.stage().of(shared.tiles));
    const TileNotes<K, S>& notes = ring.stage().of(shared.notes);
    const u32 live =
        kOwn == 1 ? notes.live.of(first_slice()) | 0xffff0000 : notes.live.words[first_slice() / 2];
    float logits[kLogits] = {};
    products.template multiply_keys<kOwn>(tile + Shared::keys_at(first_slice(), head()),
                                          Shared::keys_at(1, 0), logits);
    shared.team_sum.add_up(logits, warp / kTeam, warp % kTeam, 2 + warp / kTeam, turn);
    KeyScales<K> scales[kLogits];
#pragma unroll
    for (int i = 0; i < kLogits; ++i) {
      scales[i] = KeyScales<K>(notes, head(), first_slice() * kSlice + key_of(i));
      logits[i] = scales[i].logit(rows[row_of(i)], logits[i] * factors[row_of(i)], place + key_of(i));
    }
    typename Products::Selectors selectors[kOwn];
    if (__builtin_expect(__any_sync(kAllLanes, live != ~0U || !within_reach), 0)) {
#pragma unroll
      for (int i = 0; i < kLogits; ++i) {
        // A single token's reach is the part's.
        const bool in_reach =
            !K::kHasStarts || rows[row_of(i)].places_in_reach(part).holds(place + key_of(i));
        if (!(live >> key_of(i) & 1 && in_reach)) logits[i] = minus_infinity();
      }
#pragma unroll
      for (int i = 0; i < kOwn; ++i) selectors[i].keep_only(live >> kSlice * i);  // 0 times NaN is NaN.
    }
    u32 weights[kLogits / 2];
    weigh(logits, scales, softmax, sums, weights);
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      products.add_values(tile + Shared::values_at(first_slice() + i, head()), selectors[i],
                          &weights[i * kRows], sums);
  }

  // Gives the weights as the right operand of the second product.
  KJ_FN static void weigh(float (&logits)[kLogits], const KeyScales<K> (&scales)[kLogits], Softmax& softmax,
                          Sums& sums, u32 (&weights)[kLogits / 2]) {
    float fade[kRows];
    if (softmax.raise(logits, row_of, [](int) { return 1.0f; }, fade)) {
#pragma unroll
      for (int i = 0; i < Products::kSums; ++i) sums[i] *= fade[row_of(i)];
    }
#pragma unroll
    for (int i = 0; i < kLogits; ++i) logits[i] = softmax.weigh(row_of(i), logits[i], 1, scales[i]);
#pragma unroll
    for (int i = 0; i < kLogits; i += 2)
      weights[i / 2] = transposed_matrix(narrow_pair<Wide<K>>(logits[i], logits[i + 1]));
  }

  KJ_FN void leave_state(const Softmax& softmax, const Sums& sums, float value_scale) const {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      const float total = softmax.whole_total(i);
      if (row_in_part(i) >= S::kRows) continue;
      float* state = shared.states[first_slice() / kOwn][head()][row_in_part(i)];
      if (lane() < 4 && warp % kTeam == 0) store_totals<K>(state, softmax.reference[i], total);
      products.store_sums(sums, i, value_scale, state);
    }
  }

  // All the warps together merge their states.
  KJ_FN void store(const Part& part) const {
    constexpr u32 kAcross = K::kValueChannels / 4;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < S::kHeads * part.rows * kAcross; i += 32 * kDecodeWarps) {
      const u32 channel = i % kAcross * 4, head = i / kAcross % S::kHeads, row = i / kAcross / S::kHeads;
      SoftmaxState<4> state = load_state<K>(shared.states[0][head][row], channel);
      if constexpr (Shared::kStates > 1) {
        SoftmaxState<4> others[Shared::kStates - 1];
#pragma unroll
        for (int other = 1; other < Shared::kStates; ++other)
          others[other - 1] = load_state<K>(shared.states[other][head][row], channel);
        state.merge(others);
      }
      if (part.count == 1) {
        store_output(k, QueryRow<K>(part, part.kv_head + head, row), channel, state);
        continue;
      }
      float* to = Partial<K, S>::all(k.decode())[part.partial].states[head][row];
      *reinterpret_cast<float4*>(to + channel) = {state.sums[0], state.sums[1], state.sums[2], state.sums[3]};
      if (channel == 0) store_totals<K>(to, state.reference, state.total);
    }
  }

  const K& k;
  Shared& shared;
  RingConsumer<K::kStages, Readers::threads> ring;
  RingConsumer<1, Readers::threads> query_ring;
  const u32 warp;
  Products products;
  u32 turn = 0;
  float factors[kRows];
  RowLogits<K> rows[kRows];
};

template <class K>
KJ_FN void load_decode_tiles(const K& k, DecodeShared<K>& shared, u32 warp) {
  using Loader = TileLoader<K, typename K::Decode>;
  RingProducer<K::kStages> ring(shared.ring);
  Loader::run(k, k.decode(), shared.queue, warp, [&](const Loader& loader) {
    const u32 bytes =
        K::Decode::kHeads * (loader.takes(0) * shared.kKeyBytes + loader.takes(1) * shared.kValueBytes);
    loader.fill(ring, shared.notes, bytes, [&](u32 slice, u32 barrier) {
      const u32 tile = shared_address(ring.stage_of(shared.tiles));
      if (loader.takes(0)) loader.load_slice(tile + shared.keys_at(slice, 0), false, 0, barrier);
      if (loader.takes(1) && !K::kLatent)
        loader.load_slice(tile + shared.values_at(slice, 0), true, 0, barrier);
    });
  });
}

template <class K>
KJ_FN void attention_decode(const K& k) {
  constexpr u32 kWarps = kDecodeWarps + kDecodeLoaders + kQueryWarps;
  static_assert(K::kThreads == 32 * kWarps && K::Decode::kLoaders == kDecodeLoaders);
  auto& shared = shared_as<DecodeShared<K>, K::kSharedBytes>();
  const u32 warp = warp_index();
  if (elected()) {
    for (u32 stage = warp; stage < K::kStages; stage += kWarps)
      shared.ring.init(stage, TileLoader<K, typename K::Decode>::kArrivals, kDecodeWarps);
    if (warp < kPartStages) shared.queue.ring.init(warp, 1, kWarps - 1);
    if (warp == kPartStages) shared.query_ring.init(0, kQueryWarps, kDecodeWarps);
    if (warp == kDecodeWarps) prefetch_map(k.key_map), prefetch_map(k.value_map);
  }
  publish_barriers();
  __syncthreads();
  // attention_prefill has waited for the operands, and writes other rows. Then it only has to end first.
  if (!K::kPrefills) wait_for_predecessor();
  let_successor_start(k);

  if (warp >= kDecodeWarps) {
    if constexpr (K::kMovesRegisters) shrink_registers<104>();
    if (warp < kDecodeWarps + kDecodeLoaders) {
      load_decode_tiles(k, shared, warp - kDecodeWarps);
    } else {
      stage_queries(k, shared, warp - kDecodeWarps - kDecodeLoaders);
    }
    if (K::kPrefills) wait_for_predecessor();
  } else {
    if constexpr (K::kMovesRegisters) grow_registers<200>();
    DecodeWarp<K> consumer(k, shared, warp);
    shared.queue.for_each([&](const Part& part) { consumer.attend(part); });
  }
}
