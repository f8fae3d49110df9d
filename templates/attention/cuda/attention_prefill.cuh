#pragma once

#include "attention/cuda/attention_prefill_load.cuh"

// Attention for sequences with many query rows, with wgmma. Each of two warpgroups has 64 rows, or with
// K::kValueSplit both have the same rows and half of the channels each, and add up their logits.
//
// With K::kOverlaps a warpgroup multiplies one tile's values while it works out the next tile's weights.

template <class K>
class PrefillWarpgroup {
  using Shared = PrefillShared<K>;
  using S = typename K::Prefill;
  using Ring = RingConsumer<K::kStages, Readers::threads>;
  using Stage = typename Ring::Stage;
  static constexpr int kLogits = S::kTokens / 2, kOwnChannels = K::kValueChannels / K::kValueSplit;
  static constexpr u32 kQueryBarrier = 4;
  // Then a logit is a product times a positive factor, which is applied along with the reference.
  static constexpr bool kPlainLogits = !K::kHasScore && !K::kHasMask && !kTokenScales<K>;
  static_assert(S::kTokens <= 128 && kOwnChannels <= 256 && kOwnChannels % 64 == 0);
  static_assert(!K::kOverlaps || K::kStages >= 3);

 public:
  KJ_FN PrefillWarpgroup(const K& k, Shared& shared, u32 warpgroup)
      : k(k), shared(shared), ring(shared.ring), warpgroup(warpgroup) {}

  KJ_FN void attend(const Part& part) {
    const int tiles = part.tiles<S>();
    if (first_row() >= part.rows) return pass(tiles);
    const float value_scale = head_scale(k.values(), part.kv_head);
    load_queries(part);
    softmax = {};
    place = part.first_place();
    softmax.add_in_stretches(k.prefill(), tiles, sums, row_of, [&](int count) {
      if constexpr (K::kOverlaps) {
        if (count > 0) run_overlapped(count);
      } else {
        run_in_order(count);
      }
    });
#pragma unroll
    for (int row = 0; row < 2; ++row) store(part, row, value_scale);
  }

 private:
  KJ_FN static int row_of(int i) { return i / 2 % 2; }  // Of the thread's two, for a logit or a sum.
  KJ_FN int first_row() const { return warpgroup / K::kValueSplit * 64; }
  KJ_FN int first_channel() const { return warpgroup % K::kValueSplit * kOwnChannels; }
  KJ_FN auto& queries() const { return shared.queries[warpgroup / K::kValueSplit]; }

  KJ_FN Stage next_stage() {
    ring.wait();
    const Stage stage = ring.stage();
    ring.advance();
    return stage;
  }

  KJ_FN Stage values_after(Stage keys) {
    const Stage values = K::kLatent ? keys : next_stage();
    clear_dead_values(values);
    return values;
  }

  KJ_FN void pass(int tiles) {
#pragma unroll 1
    for (int left = tiles * (K::kLatent ? 1 : 2); left > 0; --left) ring.release(next_stage());
  }

  KJ_FN void run_in_order(int tiles) {
#pragma unroll 1
    for (; tiles > 0; --tiles) {
      const Stage keys = next_stage();
      multiply_keys(keys);
      take_logits<0>(keys);
      take_weights();
      const Stage values = values_after(keys);
      multiply_values(values);
      finish_values(values);
    }
  }

  KJ_FN void run_overlapped(int tiles) {
    Stage keys = next_stage();
    multiply_keys(keys);
    take_logits<0>(keys);
    take_weights();
#pragma unroll 1
    while (--tiles > 0) {
      const Stage values = values_after(keys);
      keys = next_stage();
      multiply_keys(keys);
      multiply_values(values);
      const auto finished = ring.finish(values);
      take_logits<1>(keys);
      take_weights();
      ring.release(finished);
    }
    const Stage values = values_after(keys);
    multiply_values(values);
    finish_values(values);
  }

  KJ_FN void finish_values(Stage stage) {
    const auto finished = ring.finish(stage);
    wait_for_mma<0>();
    pin(sums);
    ring.release(finished);
  }

  // The four lanes that hold a row's logits also load it. Warpgroups with the same rows store the same bits.
  KJ_FN void load_queries(const Part& part) {
    constexpr int kTogether = K::kChannels <= 256 ? 2 : 1;
    const float key_scale = head_scale(k.keys(), part.kv_head);
    K::kValueSplit == 2 ? sync_threads(kQueryBarrier, 256)
                        : sync_warpgroup();  // The last part's have been read.
#pragma unroll
    for (int first = 0; first < 2; first += kTogether) {
      QueryPacks<K> held[kTogether];
#pragma unroll
      for (int i = first; i < first + kTogether; ++i) {
        const QueryRow<K> row(part, part.kv_head, first_row() + fragment_row(2 * i));
        held[i - first].load(k, row);
        rows[i].open(k, part, row);
        reach[i] = rows[i].places_in_reach(part);
      }
#pragma unroll
      for (int i = first; i < first + kTogether; ++i) {
        factors[i] = held[i - first].stage(key_scale, [&](int pack, uint4 words) {
          const u32 at = swizzled<128>(fragment_row(2 * i) * 128 + pack % 2 * 64 + threadIdx.x % 4 * 16);
          *reinterpret_cast<uint4*>(&queries()[pack / 2][at]) = words;
        });
      }
    }
    fence_async_proxy();
    sync_warpgroup();
  }

  // Warpgroups with the same rows take half of each strip's channels.
  KJ_FN void multiply_keys(Stage stage) {
    constexpr int kInStrip = 4 / K::kValueSplit;
    const u32 first = warpgroup % K::kValueSplit * kInStrip * 2;
    const u32 right = stage.descriptor(shared.tiles) + first;
    u32 left = descriptor_address(shared_address(queries())) + first;
    // Or ptxas keeps every instruction's descriptor in registers, from one tile to the next.
    if (K::kChannels > 128) left = __shfl_sync(kAllLanes, left + threadIdx.x % 32, 0);
    begin_mma();
#pragma unroll
    for (int i = 0; i < K::kChannels / 64 * kInStrip; ++i) {
      const u32 strip = i / kInStrip, within = i % kInStrip * 2;
      K::multiply_keys(logits, tile_descriptor(left + strip * sizeof queries()[0] / 16 + within),
                       tile_descriptor(right + strip * Shared::kStripBytes / 16 + within), i > 0);
    }
    commit_mma();
  }

  KJ_FN void multiply_values(Stage stage) {
    const u32 right = stage.descriptor(shared.tiles) + first_channel() / 64 * Shared::kStripBytes / 16;
    pin(sums), pin(weights);
    begin_mma();
#pragma unroll
    for (int i = 0; i < S::kTokens / 16; ++i)
      K::multiply_values(sums, &weights[4 * i], transposed_descriptor<Shared::kStripBytes>(right + i * 128),
                         true);
    commit_mma();
  }

  // Their weight is 0, but 0 times NaN is NaN. Every warpgroup clears them for itself.
  KJ_FN void clear_dead_values(Stage stage) const {
    const auto& notes = stage.of(shared.notes);
    if (__all_sync(kAllLanes, notes.live.all())) return;
    u8* tile = const_cast<u8*>(stage.of(shared.tiles)) + first_channel() / 64 * Shared::kStripBytes;
#pragma unroll
    for (int slice = 0; slice < S::kTokens / kSlice; ++slice) {
      if (notes.live.of(slice) >> threadIdx.x % 128 / 8 & 1) continue;
#pragma unroll
      for (int strip = 0; strip < kOwnChannels / 64; ++strip)
        reinterpret_cast<uint4*>(tile + strip * Shared::kStripBytes)[slice * 128 + threadIdx.x % 128] = {};
    }
    fence_async_proxy();
    sync_warpgroup();
  }

  // A bit for each of the thread's columns that lies before this place.
  KJ_FN u32 columns_before(int end) const {
    const u32 within = clamp(end - place, 0, S::kTokens);
    return (1ULL << (within / 8 * 2 + clamp<int>(within % 8 - threadIdx.x % 4 * 2, 0, 2))) - 1;
  }

  KJ_FN void hide_unseen(const LiveKeys<S::kTokens>& keys) {
    const bool whole = keys.all() && reach[1].begin <= place && reach[0].end >= place + S::kTokens;
    if (__all_sync(kAllLanes, whole)) return;
    u32 live = 0, seen[2];
#pragma unroll
    for (int i = 0; i < S::kTokens / 8; ++i)
      live |= (keys.words[i / 4] >> (i % 4 * 8 + threadIdx.x % 4 * 2) & 3) << 2 * i;
#pragma unroll
    for (int row = 0; row < 2; ++row)
      seen[row] = live & columns_before(reach[row].end) & ~columns_before(reach[row].begin);
#pragma unroll
    for (int i = 0; i < kLogits; ++i)
      logits[i] = seen[row_of(i)] >> (i / 4 * 2 + i % 2) & 1 ? logits[i] : minus_infinity();
  }

  // Waits for the keys' product, and turns it into weights in float32. kPending later products may go on.
  template <int kPending>
  KJ_FN void take_logits(Stage stage) {
    constexpr bool kReleasesEarly = !K::kLatent && !kTokenScales<K>;
    const auto& notes = stage.of(shared.notes);
    const LiveKeys<S::kTokens> live = notes.live;
    const auto finished = kReleasesEarly ? ring.finish(stage) : typename Ring::Finished();
    wait_for_mma<kPending>();
    pin(logits);
    if (kReleasesEarly) ring.release(finished);
    shared.team_sum.add_up(logits, 0, warpgroup, kQueryBarrier + 1, turn);
    const auto scales_of = [&](int i) { return KeyScales<K>(notes, 0, fragment_column(i)); };
    const auto factor_of = [&](int row) { return kPlainLogits ? factors[row] : 1; };
#pragma unroll
    for (int i = 0; i < kLogits && !kPlainLogits; ++i)
      logits[i] =
          scales_of(i).logit(rows[row_of(i)], logits[i] * factors[row_of(i)], place + fragment_column(i));
    hide_unseen(live);
    place += S::kTokens;
    fades = softmax.raise(logits, row_of, factor_of, fade);
#pragma unroll
    for (int i = 0; i < kLogits; ++i)
      logits[i] = softmax.weigh(row_of(i), logits[i], factor_of(row_of(i)), scales_of(i));
    pin(logits);
    if (!kReleasesEarly && !K::kLatent) ring.release(stage);
  }

  // Waits for the values' product. Ahead of the branch, ptxas would move that wait above the exponentials.
  KJ_FN void take_weights() {
    if (fades) {
      wait_for_mma<0>();
      pin(sums);
#pragma unroll
      for (int i = 0; i < kOwnChannels / 2; ++i) sums[i] *= fade[row_of(i)];
    }
    wait_for_mma<0>();
    pin(sums);
#pragma unroll
    for (int i = 0; i < kLogits / 2; ++i) weights[i] = narrow_pair<Wide<K>>(logits[2 * i], logits[2 * i + 1]);
  }

  // One of the thread's two rows.
  KJ_FN void store(const Part& part, int which, float value_scale) const {
    const int row = first_row() + fragment_row(2 * which), lane = threadIdx.x % 4;
    const bool exists = row < part.rows, leads = exists && lane == 0 && first_channel() == 0;
    const auto sum = [&](int i) { return sums[i / 2 * 4 + which * 2 + i % 2]; };
    SoftmaxState<1> state = {softmax.reference[which], softmax.whole_total(which), {value_scale}};
    if (part.count > 1) {
      float* to = Partial<K, S>::all(k.prefill())[part.partial].states[0][row];
      if (leads) store_totals<K>(to, state.reference, state.total);
#pragma unroll
      for (int i = 0; i < kOwnChannels / 4; i += 2) {
        const u32 pair[] = {bits_of(sum(i) * value_scale), bits_of(sum(i + 1) * value_scale)};
        store_if<8>(exists, to + first_channel() + 2 * lane + 4 * i, pair);
      }
      return;
    }
    const QueryRow<K> query(part, part.kv_head, row);
    state.finish(k, query, leads);
    auto* to = k.out().at(query.token, query.head, first_channel() + lane * kPack);
#pragma unroll
    for (int first = 0; first < kOwnChannels; first += 32) {
      // Each of the row's four lanes then has eight channels in a run.
      auto pack = make_pack<typename K::Query>([&](int i) { return sum(first / 4 + i) * state.sums[0]; });
      u32* word = pack.word;
      trade(word[0], word[1], 1), trade(word[2], word[3], 1), trade(word[0], word[2], 2),
          trade(word[1], word[3], 2);
      store_pack<K::kOutWidth>(to + first * k.out().stride[2], k.out().stride[2], exists ? kPack : 0, pack);
    }
  }

  const K& k;
  Shared& shared;
  Ring ring;
  const u32 warpgroup;
  u32 turn = 0;
  bool fades;
  int place;  // Of the next tile whose logits are taken.
  RowLogits<K> rows[2];
  Range reach[2];  // Places.
  RunningSoftmax<2, 0b11> softmax;
  float factors[2], fade[2], logits[kLogits], sums[kOwnChannels / 2];
  u32 weights[kLogits / 2];
};

template <class K>
KJ_FN void attention_prefill(const K& k) {
  using Shared = PrefillShared<K>;
  constexpr u32 kConsumers = 8, kLoaded = TileLoader<K, typename K::Prefill>::kArrivals;
  constexpr u32 kLoaders = K::Prefill::kLoaders;
  constexpr int kProducerRegisters = K::kValueChannels > 128 ? 56 : 72;
  auto& shared = shared_as<Shared, K::kSharedBytes>();
  const u32 warp = warp_index();
  if (elected()) {
    if (warp < K::kStages) shared.ring.init(warp, Shared::kWidens ? kWideningWarps : kLoaded, kConsumers);
    if (warp < K::kCodeStages) shared.code_ring.init(warp, kLoaded, kWideningWarps);
    if (warp < kPartStages)
      shared.queue.ring.init(warp, 1, kConsumers + kLoaders - 1 + (Shared::kWidens ? kWideningWarps : 0));
    if (warp == kConsumers) prefetch_map(k.key_map), prefetch_map(k.value_map);
  }
  publish_barriers();
  __syncthreads();
  begin_after_predecessor(k);

  if (warp >= kConsumers) {
    shrink_registers<kProducerRegisters>();
    if (warp < kConsumers + kLoaders) {
      load_prefill_tiles(k, shared, warp - kConsumers);
    } else if constexpr (Shared::kWidens) {
      Widener<K>(shared, warp - kConsumers - kLoaders).run();
    }
  } else {
    grow_registers<(504 - kProducerRegisters) / 2>();
    PrefillWarpgroup<K> consumer(k, shared, warp / 4);
    shared.queue.for_each([&](const Part& part) { consumer.attend(part); });
  }
}
