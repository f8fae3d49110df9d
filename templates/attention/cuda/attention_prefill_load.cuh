#pragma once

#include "attention/cuda/attention_load.cuh"
#include "attention/cuda/attention_softmax.cuh"

// How tiles reach attention_prefill's ring, in 16 bits: keys and values in turn, a stage each, or with
// kLatent the keys alone. A tile is strips of 64 channels, as wgmma takes them. TMA brings a 16-bit cache
// straight there. FP8 codes and shuffled caches land in a second ring, from which three warps widen and
// reorder them.

constexpr u32 kWideningWarps = 3;

template <class K>
struct PrefillShared {
  using S = typename K::Prefill;
  using Notes = TileNotes<K, S>;
  static constexpr u32 kCodeBytes = sizeof(typename K::Keys::Code);
  static constexpr bool kWidens = kCodeBytes == 1 || K::Keys::kOrder != Order::plain;
  static constexpr int kWidest = greater(K::kChannels, K::kValueChannels);
  static constexpr u32 kStripBytes = S::kTokens * 128;
  static_assert(K::kChannels % 64 == 0 && K::kValueChannels % 64 == 0);

  u8 tiles[K::kStages][kWidest / 64 * kStripBytes];
  u8 queries[S::kRows / 64][K::kChannels / 64][64 * 128];
  u8 codes[K::kCodeStages][kWidens ? S::kTokens * kWidest * kCodeBytes : 16];
  TeamSum<1, K::kValueSplit, 128, S::kTokens / 2> team_sum;
  Notes notes[K::kStages], code_notes[K::kCodeStages];
  RingBarriers<K::kStages> ring;
  RingBarriers<K::kCodeStages> code_ring;
  PartQueue queue;
};

template <class K>
KJ_FN void load_prefill_tiles(const K& k, PrefillShared<K>& shared, u32 warp) {
  using Shared = PrefillShared<K>;
  using Loader = TileLoader<K, typename K::Prefill>;
  static_assert(Loader::kSharers <= (Shared::kWidens ? 1 : 2));
  RingProducer<K::kStages> ring(shared.ring);
  RingProducer<K::kCodeStages> code_ring(shared.code_ring);
  Loader::run(k, k.prefill(), shared.queue, warp, [&](const Loader& loader) {
#pragma unroll 1
    for (int of_values = 0; of_values < (K::kLatent ? 1 : 2); ++of_values) {
      const u32 channels = of_values ? K::kValueChannels : K::kChannels;
      if constexpr (Shared::kWidens) {
        const u32 bytes = kSlice * channels * Shared::kCodeBytes;
        loader.fill(code_ring, shared.code_notes, bytes, [&](u32 slice, u32 barrier) {
          loader.load_slice(shared_address(code_ring.stage_of(shared.codes)) + slice * bytes, of_values, 0,
                            barrier);
        });
      } else {
        const u32 strips = channels / 64, first = loader.takes(0) ? 0 : 1;
        const u32 own = (strips - first + Loader::kSharers - 1) / Loader::kSharers;
        loader.fill(ring, shared.notes, own * kSlice * 128, [&](u32 slice, u32 barrier) {
          const u32 to = shared_address(ring.stage_of(shared.tiles)) + slice * kSlice * 128;
#pragma unroll 1
          for (u32 strip = first; strip < strips; strip += Loader::kSharers)
            loader.load_slice(to + strip * Shared::kStripBytes, of_values, strip, barrier);
        });
      }
    }
  });
}

template <class K>
class Widener {
  using Shared = PrefillShared<K>;
  using S = typename K::Prefill;

 public:
  KJ_FN Widener(Shared& shared, u32 warp)
      : shared(shared), from(shared.code_ring), to(shared.ring), warp(warp) {}

  KJ_FN void run() {
    shared.queue.for_each([&](const Part& part) {
#pragma unroll 1
      for (int left = part.tiles<S>() * (kAlike && !K::kLatent ? 2 : 1); left > 0; --left) {
        pass_on(widen_rows<K::kChannels, K::kKeySpan>);
        if constexpr (!kAlike)
          pass_on(kTokensMinor ? widen_columns : widen_rows<K::kValueChannels, K::kValueSpan>);
      }
    });
  }

 private:
  static constexpr u32 kCodeBytes = Shared::kCodeBytes;
  static constexpr bool kTokensMinor = K::Values::kOrder == Order::shuffled_v;
  static constexpr bool kAlike = K::kLatent || (K::kChannels == K::kValueChannels && !kTokensMinor);
  static constexpr auto pair = widen_pair<typename K::Keys::Code>;

  KJ_FN static u32 lane() { return threadIdx.x % 32; }

  KJ_FN void pass_on(void widen(const u8* codes, u8* tile, u32 warp)) {
    from.wait();
    to.acquire();
    widen(from.stage().of(shared.codes), to.stage_of(shared.tiles), warp);
    const auto* notes = reinterpret_cast<const uint4*>(&from.stage().of(shared.code_notes));
    for (u32 i = (kWideningWarps - 1 - warp) * 32 + lane(); i < sizeof shared.notes[0] / 16;
         i += 32 * kWideningWarps)
      reinterpret_cast<uint4*>(&to.stage_of(shared.notes))[i] = notes[i];
    const auto finished = from.finish(from.stage());  // Its fence also shows the stores to wgmma.
    __syncwarp();
    from.release(finished);
    if (lane() == 0) arrive(to.full());
    from.advance(), to.advance();
  }

  // Of 16 bytes of a key in the tile.
  KJ_FN static u32 offset_in_tile(u32 key, u32 byte) {
    return byte / 128 * Shared::kStripBytes + key / 8 * 1024 + swizzled<128>(key % 8 * 128 + byte % 128);
  }

  // A warp takes 64 bytes of eight keys at a time, so that neither side has bank conflicts.
  template <u32 kChannels, int kSpan>
  KJ_FN static void widen_rows(const u8* codes, u8* tile, u32 warp) {
    constexpr u32 kAcross = kChannels * kCodeBytes / 64, kHeld = kAcross % 3 == 0 ? 3 : 2 - kAcross % 2;
    constexpr u32 kGroups = kAcross / kHeld;
#pragma unroll 1
    for (u32 unit = warp; unit < S::kTokens / kSlice * kGroups; unit += kWideningWarps) {
      const u8* from = codes + unit / kGroups * kSlice * 64 * kAcross;
      u8* to = tile + unit / kGroups * kSlice * 128;
      const auto key = [](u32 i) { return i % 2 * 8 + lane() % 8; };
      const auto byte = [&](u32 i) { return (unit % kGroups * kHeld + i / 2) * 64 + lane() / 8 * 16; };
      uint4 held[2 * kHeld];
#pragma unroll
      for (u32 i = 0; i < 2 * kHeld; ++i)
        held[i] = *reinterpret_cast<const uint4*>(from + offset_in_slice<kSpan>(key(i), byte(i)));
#pragma unroll
      for (u32 i = 0; i < 2 * kHeld; ++i) {
        const u32 at = offset_in_tile(key(i), byte(i) * 2 / kCodeBytes);
        *reinterpret_cast<uint4*>(to + at) = kCodeBytes == 2 ? held[i] : widened(held[i].x, held[i].y);
        if (kCodeBytes == 1) *reinterpret_cast<uint4*>(to + (at ^ 16)) = widened(held[i].z, held[i].w);
      }
    }
  }

  // Shuffled values: 16 bytes of tokens for 32 channels at a time, which stmatrix transposes.
  KJ_FN static void widen_columns(const u8* codes, u8* tile, u32 warp) {
    constexpr u32 kAcross = K::kValueChannels / 32, kInRun = 16 / kCodeBytes;
#pragma unroll 1
    for (u32 run = warp; run < S::kTokens / kInRun; run += kWideningWarps) {
#pragma unroll 4
      for (u32 i = 0; i < kAcross; ++i) {
        u32 words[4];
        load_matrices(words, shared_address(codes) + ((run * kAcross + i) * 32 + lane()) * 16);
#pragma unroll
        for (u32 half = 0; half < kInRun / 8; ++half) {
          u32 wide[4];
#pragma unroll
          for (int j = 0; j < 4; ++j) wide[j] = kCodeBytes == 2 ? words[j] : pair(words[j], half);
          const u32 key =
              run * kInRun + (kCodeBytes == 2 ? lane() % 8 : lane() % 8 / 2 * 4 + half * 2 + lane() % 2);
          store_transposed<4>(shared_address(tile) + offset_in_tile(key, i * 64 + lane() / 8 * 16), wide);
        }
      }
    }
  }

  KJ_FN static uint4 widened(u32 low, u32 high) {
    return {pair(low, 0), pair(low, 1), pair(high, 0), pair(high, 1)};
  }

  Shared& shared;
  RingConsumer<K::kCodeStages, Readers::threads> from;
  RingProducer<K::kStages> to;
  const u32 warp;
};
