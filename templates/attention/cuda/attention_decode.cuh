#pragma once

#include "attention/cuda/attention_load.cuh"
#include "attention/cuda/attention_softmax.cuh"

// Attention for sequences with few query rows, at the speed of memory. The keys are the tensor cores' 16-row
// operand and the query rows their 8-column one, so that little of a product is padding. It uses mma.sync:
// FP8 codes pass through registers anyway, to be widened, and each warp can then keep a softmax of its own.
//
// Of a tile, a warp takes one slice of one head. Where the registers would not hold a whole head,
// K::kChannelWarps share it, and add up their logits.

constexpr int kDecodeWarps = 8, kQueryWarps = 2;

template <class K>
struct DecodeShared {
  using S = typename K::Decode;
  using Code = typename K::Keys::Code;
  static constexpr int kSlices = S::kTokens / kSlice, kTeam = K::kChannelWarps;
  static constexpr u32 kKeyBytes = kSlice * K::kChannels * sizeof(Code);
  static constexpr u32 kValueBytes = K::kLatent ? 0 : kSlice * K::kValueChannels * sizeof(Code);
  static_assert(kSlices * S::kHeads * kTeam == kDecodeWarps);

  struct {
    u8 keys[kSlices][S::kHeads * kKeyBytes], values[kSlices][greater(S::kHeads * kValueBytes, 1024U)];
  } tiles[K::kStages];
  float states[kSlices][S::kHeads][S::kRows][K::kValueChannels + 4];  // As in Partial.
  float4 products[2][kTeam > 1 ? kDecodeWarps : 1][ceil_div(S::kRows, 8)][kTeam > 1 ? 32 : 1];
  // The next part's. The rows' pitch keeps the lanes that read them in different banks.
  struct alignas(16) {
    Wide<K> rows[S::kHeads][S::kRows][K::kChannels + 16 / sizeof(Code)];
    float factors[S::kHeads][S::kRows], value_scales[S::kHeads];
  } queries[1];
  TileNotes<K, S> notes[K::kStages];
  RingBarriers<K::kStages> ring;
  RingBarriers<1> query_ring;
  PartQueue queue;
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
      staged.factors[head][row] = packs.stage(key_scale, [&](u32 channel, uint4 words) {
        *reinterpret_cast<uint4*>(&staged.rows[head][row][channel]) = words;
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
  using Code = typename K::Keys::Code;
  static constexpr int kTeam = Shared::kTeam, kEights = ceil_div(S::kRows, 8);
  // A step is one ldmatrix: 32 bytes of 16 keys, for one or two instructions. A team's warps take them in
  // turn.
  static constexpr int kInStep = 2 / sizeof(Code), kStepChannels = 16 * kInStep;
  static constexpr int kKeySteps = ceil_div(K::kChannels, kStepChannels* kTeam);
  static constexpr int kValueSteps = K::kValueChannels / (kStepChannels * kTeam);
  static_assert(K::kChannels % kStepChannels == 0 && K::kValueChannels % (kStepChannels * kTeam) == 0);

  static constexpr bool kTokensMinor = K::Values::kOrder == Order::shuffled_v;
  static constexpr bool kPairsChannels = kInStep == 2 && !kTokensMinor,
                        kPairsKeys = kInStep == 2 && kTokensMinor;

  // A thread has keys lane / 4 and that plus 8, and of each eight rows those from 2 * (lane % 4).
  using Logits = float[kEights][4];
  using Sums = float[kValueSteps * kInStep * kEights * 4];  // Blocks of 16 channels, each like Logits.
  using Softmax = RunningSoftmax<2 * kEights, 0b11100>;

 public:
  KJ_FN DecodeWarp(const K& k, Shared& shared, u32 warp)
      : k(k), shared(shared), ring(shared.ring), query_ring(shared.query_ring), warp(warp % kDecodeWarps) {}

  KJ_FN void attend(const Part& part) {
    const float value_scale = take_queries(part);
    Softmax softmax;
    Sums sums;
    // Slices from these places lie within every row's reach.
    const auto reach_of = [&](int row) {
      return Places<K>::of(keys_in_reach<K>(part.sequence, part.sequence.position(row)));
    };
    const Range inner = {reach_of(part.sequence.rows.end - 1).begin,
                         reach_of(part.sequence.rows.begin).end - kSlice + 1};
    int place = part.first_place() + slice() * kSlice;
    softmax.add_in_stretches(k.decode(), part.tiles<S>(), sums, softmax_row, [&](int tiles) {
#pragma unroll 1
      for (; tiles > 0; --tiles, place += S::kTokens, ring.advance()) {
        ring.wait();
        add_slice(part, place, !K::kHasStarts || inner.holds(place), softmax, sums);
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
  KJ_FN u32 member() const { return warp % kTeam; }
  KJ_FN u32 head() const { return warp / kTeam % S::kHeads; }
  KJ_FN u32 slice() const { return warp / kTeam / S::kHeads; }
  KJ_FN int first_channel(int step) const { return (step * kTeam + member()) * kStepChannels; }
  KJ_FN bool has_key_step(int step) const {
    return (step + 1) * kTeam * kStepChannels <= K::kChannels || first_channel(step) < K::kChannels;
  }
  // Of the i-th logit or sum, among the thread's rows; and of those, among the part's.
  KJ_FN static int softmax_row(int i) { return i / 4 % kEights * 2 + i % 2; }
  KJ_FN static int row_of(int i) { return i / 2 * 8 + lane() % 4 * 2 + i % 2; }

  // Where a lane gets four tokens of a value at once, the keys take the order in which it multiplies those.
  KJ_FN static u32 key_of(u32 row) { return kPairsKeys ? row % 8 / 2 * 4 + row / 8 * 2 + row % 2 : row; }

  template <int kSpan>
  KJ_FN u32 address_of(u32 slice_address, int step) const {
    const u32 first = offset_in_slice<kSpan>(key_of(lane() % 16), member() * 32 + lane() / 16 * 16),
              byte = step * kTeam * 32;
    return slice_address + (first ^ byte % kSpan) + byte / kSpan * kSlice * kSpan;
  }

  // In the order in which ldmatrix gives a lane the keys' channels. Gives the values' scale.
  KJ_FN float take_queries(const Part& part) {
#pragma unroll
    for (int i = 0; i < 2 * kEights; ++i)
      rows[i].open(k, part, QueryRow<K>(part, part.kv_head + head(), row_of(i)));
    query_ring.wait();
    const auto& staged = query_ring.stage().of(shared.queries);
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight) {
      const auto* row = staged.rows[head()][lesser<int>(8 * eight + lane() / 4, S::kRows - 1)];
#pragma unroll
      for (int i = 0; i < kKeySteps * kInStep; ++i) {
        const int step = i / kInStep;
        const auto* from = row + (has_key_step(step) ? first_channel(step) : 0) + i % kInStep * 16 +
                           lane() % 4 * 2 * kInStep;
        const u32* words = reinterpret_cast<const u32*>(from);
        const uint2 both = kInStep == 2 ? *reinterpret_cast<const uint2*>(from) : uint2{words[0], words[4]};
        queries[eight][2 * i] = both.x, queries[eight][2 * i + 1] = both.y;
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kEights; ++i)
      factors[i] = staged.factors[head()][lesser(row_of(i), S::kRows - 1)];
    const float value_scale = staged.value_scales[head()];
    query_ring.release(query_ring.stage());
    query_ring.advance();
    return value_scale;
  }

  KJ_FN void add_slice(const Part& part, int place, bool within_reach, Softmax& softmax, Sums& sums) {
    const auto& tile = ring.stage().of(shared.tiles);
    const TileNotes<K, S>& notes = ring.stage().of(shared.notes);
    const u32 live = notes.live.of(slice());
    const u32 keys = shared_address(tile.keys[slice()]) + head() * Shared::kKeyBytes;
    const u32 values = shared_address(tile.values[slice()]) + head() * Shared::kValueBytes;
    Logits logits;
    multiply_keys(keys, logits);
    if constexpr (kTeam > 1) add_across_team(logits);
    KeyScales<K> scales[2] = {};
#pragma unroll
    for (int i = 0; i < 4 * kEights; ++i) {
      const int half = i / 2 % 2, key = key_of(lane() / 4 + 8 * half), in_tile = slice() * kSlice + key;
      if constexpr (kTokenScales<K>)
        scales[half] = {notes.scales[0][head()][in_tile], notes.scales[1][head()][in_tile]};
      logits[i / 4][i % 4] = scales[half].logit(rows[softmax_row(i)], logits[i / 4][i % 4], place + key);
    }
    selectors[0] = selectors[1] = kPairsChannels ? 0x3120 : 0x3210;
    if (__builtin_expect(__any_sync(kAllLanes, live != 0xffff || !within_reach), 0))
      hide_unseen(part, place, live, logits);
    u32 weights[kEights][2];
    weigh(logits, scales, softmax, sums, weights);
    add_values(K::kLatent ? keys : values, weights, sums);
  }

  // The values of keys that are not live must go too, since 0 times NaN is NaN. `selectors` are for the
  // permutation of their bytes, where 4 picks a zero.
  KJ_FN void hide_unseen(const Part& part, int place, u32 live, Logits& logits) {
#pragma unroll
    for (int i = 0; i < 4 * kEights; ++i) {
      const int key = key_of(lane() / 4 + i / 2 % 2 * 8);
      // A single token's reach is the part's.
      const bool in_reach = !K::kHasStarts || rows[softmax_row(i)].places_in_reach(part).holds(place + key);
      if (!(live >> key & 1 && in_reach)) logits[i / 4][i % 4] = minus_infinity();
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int half = i / 4, byte = i % 4, source = kPairsChannels ? byte % 2 * 2 + byte / 2 : byte;
      const u32 key = kPairsKeys ? lane() % 4 * 4 + source : 8 * half + lane() % 4 * 2 + source / 2;
      if (!(live >> key & 1)) selectors[half] ^= (source ^ 4) << 4 * byte;
    }
  }

  KJ_FN void multiply_keys(u32 keys, Logits& logits) const {
    Logits chains[2] = {};  // Each instruction waits for the one before it in its chain.
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      if (!has_key_step(step)) continue;
      u32 words[4];
      load_matrices(words, address_of<K::kKeySpan>(keys, step));
#pragma unroll
      for (int half = 0; half < kInStep; ++half) {
        u32 left[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if constexpr (kInStep == 1) left[i] = words[i];
          if constexpr (kInStep == 2) left[i] = widen_pair<Code>(words[2 * half + i % 2], i / 2);
        }
        const int index = step * kInStep + half;
#pragma unroll
        for (int eight = 0; eight < kEights; ++eight)
          K::mma(chains[index % 2][eight], left, &queries[eight][2 * index]);
      }
    }
#pragma unroll
    for (int i = 0; i < 4 * kEights; ++i)
      logits[i / 4][i % 4] = (chains[0][i / 4][i % 4] + chains[1][i / 4][i % 4]) * factors[i / 4 * 2 + i % 2];
  }

  // Two sets of slots are enough, since no warp passes a barrier before the others have read the last set.
  KJ_FN void add_across_team(Logits& logits) {
    auto& products = shared.products[turn ^= 1];
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight) {
      const float* own = logits[eight];
      products[warp][eight][lane()] = {own[0], own[1], own[2], own[3]};
    }
    sync_threads(2 + warp / kTeam, 32 * kTeam);
#pragma unroll
    for (int eight = 0; eight < kEights; ++eight) {
      float* sum = logits[eight];
#pragma unroll
      for (int other = 0; other < kTeam; ++other) {
        const float4 term = products[warp - member() + other][eight][lane()];
        if (other == 0) sum[0] = term.x, sum[1] = term.y, sum[2] = term.z, sum[3] = term.w;
        if (other > 0) sum[0] += term.x, sum[1] += term.y, sum[2] += term.z, sum[3] += term.w;
      }
    }
  }

  // Gives the weights as the right operand of the second product.
  KJ_FN static void weigh(const Logits& logits, const KeyScales<K> (&scales)[2], Softmax& softmax, Sums& sums,
                          u32 (&weights)[kEights][2]) {
    float largest[2 * kEights], fade[2 * kEights];
#pragma unroll
    for (int i = 0; i < 2 * kEights; ++i) largest[i] = fmaxf(logits[i / 2][i % 2], logits[i / 2][2 + i % 2]);
    if (softmax.raise(largest, fade)) {
#pragma unroll
      for (int i = 0; i < int(sizeof sums / sizeof *sums); ++i) sums[i] *= fade[softmax_row(i)];
    }
#pragma unroll
    for (int i = 0; i < 2 * kEights; ++i) {
      const int eight = i / 2, half = i % 2;
      float pair[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        pair[j] = fn::exp2(logits[eight][2 * half + j] - softmax.reference[2 * eight + j]);
        softmax.total[2 * eight + j] = scales[half].add_to_total(pair[j], softmax.total[2 * eight + j]);
      }
      weights[eight][half] = transposed_matrix(narrow_pair<Wide<K>>(pair[0], pair[1]));
    }
  }

  // A transposed word of FP8 has two channels of two keys, and the permutation pairs them by channel.
  KJ_FN void add_values(u32 values, const u32 (&weights)[kEights][2], Sums& sums) const {
#pragma unroll
    for (int step = 0; step < kValueSteps; ++step) {
      u32 words[4];
      if constexpr (kTokensMinor) {
        const u32 row =
            kPairsKeys ? lane() : lane() / 8 % 2 * K::kValueChannels + lane() / 16 * 8 + lane() % 8;
        load_matrices(words, values + 16 * (first_channel(step) + row));
      } else {
        load_matrices<true>(words, address_of<K::kValueSpan>(values, step));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) asm("prmt.b32 %0, %0, 0, %1;" : "+r"(words[i]) : "r"(selectors[i % 2]));
#pragma unroll
      for (int half = 0; half < kInStep; ++half) {
        u32 left[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if constexpr (kInStep == 1) left[i] = words[i % 2 * 2 + i / 2];
          if constexpr (kPairsChannels) left[i] = widen_pair<Code>(words[2 * half + i / 2], i % 2);
          if constexpr (kPairsKeys) left[i] = widen_pair<Code>(words[2 * half + i % 2], i / 2);
        }
#pragma unroll
        for (int eight = 0; eight < kEights; ++eight)
          K::mma(&sums[((step * kInStep + half) * kEights + eight) * 4], left, weights[eight]);
      }
    }
  }

  KJ_FN void leave_state(const Softmax& softmax, const Sums& sums, float value_scale) const {
#pragma unroll
    for (int i = 0; i < 2 * kEights; ++i) {
      const float total = softmax.whole_total(i);
      if (row_of(i) >= S::kRows) continue;
      float* state = shared.states[slice()][head()][row_of(i)];
      if (lane() < 4 && member() == 0)
        state[K::kValueChannels] = softmax.reference[i], state[K::kValueChannels + 1] = total;
#pragma unroll
      for (int block = 0; block < kValueSteps * kInStep; ++block) {
        const float* sum = &sums[(block * kEights + i / 2) * 4 + i % 2];
        float* to = state + first_channel(block / kInStep) + block % kInStep * 16;
        if constexpr (kPairsChannels) {
          reinterpret_cast<float2*>(to)[lane() / 4] = {sum[0] * value_scale, sum[2] * value_scale};
        } else {
          to[lane() / 4] = sum[0] * value_scale, to[lane() / 4 + 8] = sum[2] * value_scale;
        }
      }
    }
  }

  // All the warps together merge the slices' states.
  KJ_FN void store(const Part& part) const {
    constexpr u32 kAcross = K::kValueChannels / 4;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < S::kHeads * part.rows * kAcross; i += 32 * kDecodeWarps) {
      const u32 channel = i % kAcross * 4, head = i / kAcross % S::kHeads, row = i / kAcross / S::kHeads;
      SoftmaxState<4> state = load_state<K>(shared.states[0][head][row], channel);
      if constexpr (Shared::kSlices > 1) {
        SoftmaxState<4> others[Shared::kSlices - 1];
#pragma unroll
        for (int slice = 1; slice < Shared::kSlices; ++slice)
          others[slice - 1] = load_state<K>(shared.states[slice][head][row], channel);
        state.merge(others);
      }
      if (part.count == 1) {
        store_output(k, QueryRow<K>(part, part.kv_head + head, row), channel, state);
        continue;
      }
      float* to = Partial<K, S>::all(k.decode())[part.partial].states[head][row];
      *reinterpret_cast<float4*>(to + channel) = {state.sums[0], state.sums[1], state.sums[2], state.sums[3]};
      if (channel == 0) *reinterpret_cast<float2*>(to + K::kValueChannels) = {state.reference, state.total};
    }
  }

  const K& k;
  Shared& shared;
  RingConsumer<K::kStages, Readers::threads> ring;
  RingConsumer<1, Readers::threads> query_ring;
  const u32 warp;
  u32 turn = 0;
  u32 queries[kEights][kKeySteps * kInStep * 2];
  float factors[2 * kEights];
  RowLogits<K> rows[2 * kEights];
  u32 selectors[2];
};

template <class K>
KJ_FN void attention_decode(const K& k) {
  using Shared = DecodeShared<K>;
  using Loader = TileLoader<K, typename K::Decode>;
  auto& shared = shared_as<Shared, K::kSharedBytes>();
  const u32 warp = warp_index();
  if (elected()) {
    for (u32 stage = warp; stage < K::kStages; stage += K::kThreads / 32)
      shared.ring.init(stage, Loader::kArrivals, kDecodeWarps);
    if (warp < kPartStages) shared.queue.ring.init(warp, 1, K::kThreads / 32 - 1);
    if (warp == kPartStages) shared.query_ring.init(0, kQueryWarps, kDecodeWarps);
    if (warp == kDecodeWarps) prefetch_map(k.key_map), prefetch_map(k.value_map);
  }
  publish_barriers();
  __syncthreads();
  // attention_prefill has waited for the operands, and writes other rows. Then it only has to end first.
  if (!K::kPrefills) wait_for_predecessor();
  let_successor_start(k);

  if (warp < kDecodeWarps) {
    DecodeWarp<K> consumer(k, shared, warp);
    shared.queue.for_each([&](const Part& part) { consumer.attend(part); });
    return;
  }
  if (warp >= kDecodeWarps + K::Decode::kLoaders)
    return stage_queries(k, shared, warp - kDecodeWarps - K::Decode::kLoaders);
  RingProducer<K::kStages> ring(shared.ring);
  Loader::run(k, k.decode(), shared.queue, warp - kDecodeWarps, [&](const Loader& loader) {
    constexpr u32 kBytes = K::Decode::kHeads * (Shared::kKeyBytes + Shared::kValueBytes);
    loader.fill(ring, shared.notes, kBytes, [&](u32 slice, u32 barrier) {
      auto& tile = ring.stage_of(shared.tiles);
      loader.load_slice(shared_address(tile.keys[slice]), false, 0, barrier);
      if (!K::kLatent) loader.load_slice(shared_address(tile.values[slice]), true, 0, barrier);
    });
  });
  if (K::kPrefills) wait_for_predecessor();
}
