#pragma once

#include "attention/cuda/attention_schedule.cuh"
#include "base/cuda/pack.cuh"

// The query rows of a part, and the type in which the tensor cores get them.

// Both products take 16 bits. FP8 codes are exact in f16.
template <class K>
using Wide = Select<sizeof(typename K::Keys::Code) == 1, f16, typename K::Keys::Code>;

// Two of a word's four codes. With a shift in place of the move, it takes one more instruction.
template <class Code>
KJ_FN u32 widen_pair(u32 codes, int half) {
  u16 halves[2];
  u32 pair = 0;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(codes));
  if constexpr (kSame<Code, e4m3>) asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[half]));
  if constexpr (kSame<Code, e5m2>) asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(pair) : "h"(halves[half]));
  return pair;
}

// A scale that the whole of a head has, or 1.
template <class P>
KJ_FN float head_scale(const P& cache, int kv_head) {
  if constexpr (P::kScales == Scales::given) return *scale_at(cache, Slot{}, kv_head);
  return 1;
}

// One of a part's query rows. Those past the last repeat it.
template <class K>
struct QueryRow {
  int token, head;

  KJ_FN QueryRow(int token, int head) : token(token), head(head) {}
  KJ_FN QueryRow(const Part& part, int kv_head, int row) {
    const u32 index = part.first_row + lesser(row, part.rows - 1);
    token = part.sequence.rows.begin + index / K::kGroup;
    head = kv_head * K::kGroup + index % K::kGroup;
  }
};

// A row of q in four neighbouring lanes, which take its packs in turn.
template <class K>
struct QueryPacks {
  static constexpr int kPacks = ceil_div(K::kChannels, 4 * kPack);
  Pack<typename K::Query> packs[kPacks];

  KJ_FN static int channel(int pack) { return (4 * pack + threadIdx.x % 4) * kPack; }
  KJ_FN static bool exists(int pack) {
    return K::kChannels % (4 * kPack) == 0 || channel(pack) < K::kChannels;
  }

  KJ_FN void load(const K& k, QueryRow<K> row) {
    const auto* first = k.q().at(row.token, row.head, channel(0));
    const i64 stride = k.q().stride[2];
#pragma unroll
    for (int p = 0; p < kPacks; ++p)
      packs[p] = load_pack<K::kQueryWidth>(first + 4 * kPack * p * stride, stride, exists(p) ? kPack : 0);
  }

  // Calls store(pack, words) with q in the type Wide, and gives the positive factor that turns its
  // products into `s`, in powers of two unless there is a score. From bf16, a power of two brings q into
  // f16's range.
  KJ_FN float stage(float key_scale, auto store) const {
    constexpr bool kConverts = !kSame<typename K::Query, Wide<K>>;
    static_assert(!kConverts || kSame<typename K::Query, bf16>, "f16 would lose bits");
    Pack<typename K::Query> largest{};
#pragma unroll
    for (const auto& pack : packs) keep_larger(largest, pack);
    const u32 exponent =
        kConverts ? clamp<u32>(bits_of(group_max<4, 32>(pack_amax(largest))) >> 23, 32, 254) - 14 : 127;
    const u32 sign = bits_of(key_scale) & 0x80000000;
    const float factor = float_of((254 - exponent) << 23 | sign);
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      const auto wide = make_pack<Wide<K>>([&](int i) { return packs[p][i] * factor; });
      const auto word = [&](int i) {
        return kConverts ? wide.word[i] : packs[p].word[i] ^ (sign | sign >> 16);
      };
      if (exists(p)) store(p, uint4{word(0), word(1), word(2), word(3)});
    }
    constexpr float kFactor = K::kSoftmaxScale * (K::kHasScore ? 1 : fn::kLog2E);
    return fn::max(float_of(exponent << 23) * fabsf(key_scale) * kFactor, 0x1p-126f);
  }
};
