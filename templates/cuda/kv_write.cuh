#pragma once

#include "common/kv_cache.hpp"
#include "cuda/kv_share.cuh"

// A row is one head of one token. Each warp works alone, on one part (q, k or v) of consecutive tokens:
// a group of P::kGroup lanes takes P::kRows heads of one token, and so reads its angles once. Neighbouring
// groups have neighbouring tokens, which fills whole sectors of a shuffled K cache.
//
// In a shuffled V cache a sector holds many tokens. There a group's rows are tokens of one head, which meet
// in shared memory and are stored from there with a lane for each token.

template <class P>
constexpr bool kStaged = P::kOrder == Order::shuffled_v;

template <class P>
struct Row {
  Pack<typename P::In> runs[Share<P>::kRuns];
  float scale;

  KJ_FN void load(const P& part, const Share<P>& share, i64 token, int head) {
    const auto in = part.in();
#pragma unroll
    for (int r = 0; r < share.kRuns; ++r)
      runs[r] = load_pack<P::kInWidth>(in.at(token, head, share.channel[r]), in.stride[2], share.count[r]);
    if constexpr (P::kScales == Scales::given) scale = *scale_at(part, Slot{}, head);
  }

  KJ_FN void transform(const Norm<P>& norm, const Rope<P>& rope) {
    Channels<P> x;
#pragma unroll
    for (int r = 0; r < Share<P>::kRuns; ++r) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) x[r][i] = runs[r][i];
    }
    if constexpr (P::kNorm) norm.apply(x);
    if constexpr (P::kRope) rope.apply(x);
#pragma unroll
    for (int r = 0; r < Share<P>::kRuns; ++r)
      runs[r] = make_pack<typename P::In>([&](int i) { return x[r][i]; });
  }

  // Every lane of the warp must call it.
  KJ_FN void compute_scale() {
    Pack<typename P::In> largest{};
#pragma unroll
    for (const auto& run : runs) keep_larger(largest, run);
    scale = scale_for<typename P::Code>(group_max<P::kGroup, 32>(pack_amax(largest)));
  }

  KJ_FN Pack<typename P::Code> codes(int r) const {
    if constexpr (kSame<typename P::In, typename P::Code>) {
      return runs[r];
    } else {
      const float factor = P::kScales == Scales::none ? 1 : 1 / scale;
      return make_pack<typename P::Code>([&](int i) { return runs[r][i] * factor; });
    }
  }
};

// Tokens past the end count as padding. They load the last token's data, so that only stores need a guard
// and no load waits for the slot.
template <class P>
KJ_FN i64 loaded_token(const P& part, i64 token) {
  return lesser(token, part.in().shape[0] - 1);
}

template <class P>
KJ_FN Slot slot_of(const P& part, i64 token) {
  Slot slot{.live = true};
  if constexpr (P::kCached) slot = locate_slot(part, *part.slots().at(loaded_token(part, token)));
  slot.live &= token < part.in().shape[0];
  return slot;
}

// Takes the group's rows through a ring of P::kHeld: as one is used, the load of a later one is issued.
// Calls store(row, slot, channel, count, codes) for each run, of padding too.
template <class P, class Store>
KJ_FN void process_rows(const P& part, i64 first_token, int first_head, Store store) {
  const auto token_of = [&](int row) { return first_token + (kStaged<P> ? row * (32 / P::kGroup) : 0); };
  const auto head_of = [&](int row) { return first_head + (kStaged<P> ? 0 : row); };
  const int rows =
      kStaged<P> || P::kHeads % P::kRows == 0 ? P::kRows : lesser(P::kRows, P::kHeads - first_head);

  const Share<P> share;
  Rope<P> rope(part, loaded_token(part, first_token));
  Row<P> held[P::kHeld];
#pragma unroll
  for (int h = 0; h < P::kHeld; ++h) {
    if (h < rows) held[h].load(part, share, loaded_token(part, token_of(h)), head_of(h));
  }
  const Slot first_slot = slot_of(part, first_token);
  const Norm<P> norm(part, share);
  if constexpr (P::kRope) rope.load_angles(part);

#pragma unroll 1
  for (int first = 0; first < P::kRows; first += P::kHeld) {
#pragma unroll
    for (int h = 0; h < P::kHeld; ++h) {
      const int index = first + h, later = index + P::kHeld;
      if (index >= rows) return;  // For the whole warp, so the shuffles below find every lane.
      Row<P> row = held[h];
      if (later < rows) held[h].load(part, share, loaded_token(part, token_of(later)), head_of(later));
      if constexpr (P::kNorm || P::kRope) row.transform(norm, rope);

      const Slot slot = kStaged<P> ? slot_of(part, token_of(index)) : first_slot;
      if constexpr (P::kScales == Scales::computed) {
        row.compute_scale();
        if (slot.live && threadIdx.x % P::kGroup == 0) *scale_at(part, slot, head_of(index)) = row.scale;
      }
#pragma unroll
      for (int r = 0; r < share.kRuns; ++r) {
        const auto codes = row.codes(r);
        store(index, slot, share.channel[r], share.count[r], codes);
        if constexpr (P::kHasOut) {
          const auto out = part.out();
          store_pack<P::kOutWidth>(out.at(token_of(index), head_of(index), share.channel[r]), out.stride[2],
                                   slot.live ? share.count[r] : 0, codes);
        }
      }
    }
  }
}

template <int kWarps, class P>
KJ_FN void write_staged(const P& part, i64 first_token, int head) {
  using Code = typename P::Code;
  __shared__ u32 tiles[kWarps][P::kTokens][P::kPitchWords];
  const auto staged = [&](int token) { return reinterpret_cast<Code*>(tiles[threadIdx.x / 32][token]); };
  const int lane = threadIdx.x % 32, group = lane / P::kGroup, token = lane % P::kTokens;

  const Slot slot = slot_of(part, first_token + token);
  process_rows(part, first_token + group, head,
               [&](int row, Slot, int channel, int count, const auto& codes) {
                 constexpr int kWidth = lesser<int>(P::kRun, 4 / sizeof(Code));
                 store_pack<kWidth>(staged(row * (32 / P::kGroup) + group) + channel, 1, count, codes);
               });
  __syncwarp();
  if (slot.live) {
    // Narrow stores, but on consecutive slots each instruction fills whole sectors.
#pragma unroll 8
    for (int c = lane / P::kTokens; c < P::kChannels; c += 32 / P::kTokens)
      *cache_at(part, slot, head, c) = staged(token)[c];
  }
  __syncwarp();  // Before the next item overwrites the tile.
}

// `index` counts this part's warps within a stripe. Heads vary fastest, so that a block reads memory in
// order.
template <class K, class P>
KJ_FN void write_part(const P& part, i64 stripe, u32 index) {
  constexpr u32 kAcross = P::kWarps / (K::kStripeTokens / P::kTokens);
  const i64 first_token = stripe * K::kStripeTokens + index / kAcross * P::kTokens;
  if (first_token >= part.in().shape[0]) return;
  if constexpr (kStaged<P>) {
    write_staged<K::kThreads / 32>(part, first_token, index % kAcross);
  } else {
    const int head = index % kAcross * P::kRows;
    process_rows(part, first_token + threadIdx.x % 32 / P::kGroup, head,
                 [&](int row, Slot slot, int channel, int count, const auto& codes) {
                   if constexpr (P::kCached) {
                     store_pack<P::kCacheWidth>(cache_at(part, slot, head + row, channel),
                                                channel_stride(part), slot.live ? count : 0, codes);
                   }
                 });
  }
}

// Tokens are cut into stripes, each with a fixed number of warps for k, then for v, then for q.
template <class K>
KJ_FN void kv_write(const K& k) {
  begin_after_predecessor();
  constexpr int kWarps = K::kThreads / 32;
  for (i64 item = blockIdx.x; item * kWarps < k.warps(); item += gridDim.x) {
    i64 stripe = item * kWarps + threadIdx.x / 32;
    const int index = peel(stripe, K::kStripeWarps);
    if (index < K::Keys::kWarps) {
      write_part<K>(k.keys(), stripe, index);
    } else if (index < K::kCachedWarps) {
      if constexpr (K::kHasValues) write_part<K>(k.values(), stripe, index - K::Keys::kWarps);
    } else {
      if constexpr (K::kHasQueries) write_part<K>(k.queries(), stripe, index - K::kCachedWarps);
    }
  }
}
