#pragma once

#include "attention/cuda/attention_schedule.cuh"
#include "base/cuda/pack.cuh"

// The softmax of Hopper's kernels. Logits are in powers of two, and a key's weight is 2^(logit - reference).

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
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      packs[p] = load_pack<K::kQueryWidth>(k.q().at(row.token, row.head, channel(p)), k.q().stride[2],
                                           exists(p) ? kPack : 0);
    }
  }

  // Calls store(channel, words) with q in the type Wide, and gives the positive factor that turns its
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
      if (exists(p)) store(channel(p), uint4{word(0), word(1), word(2), word(3)});
    }
    constexpr float kFactor = K::kSoftmaxScale * (K::kHasScore ? 1 : fn::kLog2E);
    return fn::max(float_of(exponent << 23) * fabsf(key_scale) * kFactor, 0x1p-126f);
  }
};

// What a thread needs to turn a row's products into logits.
template <class K>
struct RowLogits {
  int position;
  Variables<K> inputs;

  KJ_FN void open(const K& k, const Part& part, QueryRow<K> row) {
    position = part.sequence.position(row.token);
    inputs = load_inputs(k, row.token, row.head);
  }

  KJ_FN Range places_in_reach(const Part& part) const {
    return Places<K>::of(keys_in_reach<K>(part.sequence, position));
  }

  // With the user's score and mask.
  KJ_FN float logit(float s, int place) const {
    const int kv_pos = Places<K>::position(place);
    if constexpr (K::kHasScore) s = score(inputs, s, position, kv_pos) * fn::kLog2E;
    return unmasked(inputs, position, kv_pos) ? s : minus_infinity();
  }
};

// A key's own scales. That of its value joins the logit, so that the weights, which then include it, fit
// f16's range. The denominator takes it out again.
template <class K>
struct KeyScales {
  static constexpr bool kOfKey = K::Keys::kScales == Scales::computed;
  static constexpr bool kOfValue = K::Values::kScales == Scales::computed;
  float of_key, of_value;

  KJ_FN float logit(const RowLogits<K>& row, float s, int place) const {
    const float plain = row.logit(kOfKey ? s * of_key : s, place);
    return kOfValue ? plain + fn::log2(value_scale()) : plain;
  }
  KJ_FN float add_to_total(float weight, float total) const {
    return kOfValue ? fused(weight, fn::reciprocal(value_scale()), total) : total + weight;
  }

 private:
  KJ_FN float value_scale() const { return fmaxf(of_value, 0x1p-80f); }  // Not NaN, even if it is not live.
};

// The running state of kRows rows, each spread over the lanes that differ in the bits of kLanes.
template <int kRows, u32 kLanes>
struct RunningSoftmax {
  float reference[kRows], total[kRows];

  KJ_FN RunningSoftmax() {
#pragma unroll
    for (int row = 0; row < kRows; ++row) reference[row] = -kLargest<f32>, total[row] = 0;
  }

  // Takes each lane's largest new logits. The references move only if a weight would pass 2^15, which after
  // the first tile is rare. Then it gives true, and the sums so far must be multiplied by `fade`.
  KJ_FN bool raise(const float (&largest)[kRows], float (&fade)[kRows]) {
    bool passes = false;
#pragma unroll
    for (int row = 0; row < kRows; ++row) passes |= largest[row] - reference[row] > 15;
    if (!__any_sync(kAllLanes, passes)) return false;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      // The largest weight is then 2^9, which leaves f16 room for very small ones.
      const float raised = fmaxf(reference[row], across_lanes(largest[row], fmaxf) - 9);
      fade[row] = fn::exp2(reference[row] - raised);
      reference[row] = raised, total[row] *= fade[row];
    }
    return true;
  }

  // The tensor cores truncate as they add, which over a million keys would lose 1% of a sum. So a long part
  // is taken in stretches, between which its sums wait in this block's scratch memory. add_tiles(n) must add
  // to `sums`, whose i-th is of row_of(i).
  template <class S, int kCount>
  KJ_FN void add_in_stretches(const S& shape, int tiles, float (&sums)[kCount], auto row_of, auto add_tiles) {
    constexpr int kConsumers = 256;
#pragma unroll 1
    for (int done = 0; true; done += S::kStretchTiles) {
#pragma unroll
      for (float& sum : sums) sum = 0;
      add_tiles(lesser(tiles - done, S::kStretchTiles));
      float4* const kept = reinterpret_cast<float4*>(shape.scratch().at(blockIdx.x)) + threadIdx.x;
      if (done > 0) {
        float fade[kRows];
#pragma unroll
        for (int row = 0; row < kRows; ++row)
          fade[row] = fn::exp2(kept[(kCount / 4 + row) * kConsumers].x - reference[row]);
#pragma unroll
        for (int i = 0; i < kCount; i += 4) {
          const float4 four = kept[i / 4 * kConsumers];
          const float earlier[] = {four.x, four.y, four.z, four.w};
#pragma unroll
          for (int j = 0; j < 4; ++j) sums[i + j] = fused(earlier[j], fade[row_of(i + j)], sums[i + j]);
        }
      }
      if (done + S::kStretchTiles >= tiles) return;
#pragma unroll
      for (int i = 0; i < kCount; i += 4)
        kept[i / 4 * kConsumers] = {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]};
#pragma unroll
      for (int row = 0; row < kRows; ++row) kept[(kCount / 4 + row) * kConsumers].x = reference[row];
    }
  }

  KJ_FN float whole_total(int row) const { return across_lanes(total[row], fn::add); }

 private:
  KJ_FN static float across_lanes(float value, float combine(float, float)) {
#pragma unroll
    for (u32 bit = 1; bit < 32; bit *= 2) {
      if (kLanes & bit) value = combine(value, __shfl_xor_sync(kAllLanes, value, bit));
    }
    return value;
  }
};

// A row's softmax over some of its keys, with kCount of its channels.
template <int kCount>
struct SoftmaxState {
  float reference = -kLargest<f32>, total = 0, sums[kCount] = {};

  template <int kOthers>
  KJ_FN void merge(const SoftmaxState (&others)[kOthers]) {
    float largest = reference;
#pragma unroll
    for (const auto& other : others) largest = fmaxf(largest, other.reference);
    move_to(largest);
#pragma unroll
    for (const auto& other : others) {
      const float weight = fn::exp2(other.reference - largest);
      total = fused(other.total, weight, total);
#pragma unroll
      for (int i = 0; i < kCount; ++i) sums[i] = fused(other.sums[i], weight, sums[i]);
    }
  }

  KJ_FN void move_to(float higher) {
    const float fade = fn::exp2(reference - higher);
    reference = higher, total *= fade;
#pragma unroll
    for (float& sum : sums) sum *= fade;
  }

  // Once it has all the keys. It adds the sink, and leaves the output in `sums`.
  template <class K>
  KJ_FN void finish(const K& k, QueryRow<K> row, bool stores_lse) {
    if constexpr (K::kHasSinks) merge<1>({{sink_logit(k, row.head) * fn::kLog2E, 1}});
    const float factor = total == 0 ? 0 : fn::reciprocal(total);
#pragma unroll
    for (float& sum : sums) sum *= factor;
    if constexpr (K::kHasLse) {
      if (stores_lse) *k.lse().at(row.token, row.head) = (reference + fn::log2(total)) * (1 / fn::kLog2E);
    }
  }
};

// From a row of Partial::states.
template <class K>
KJ_FN SoftmaxState<4> load_state(const float* row, int channel) {
  const float4 sums = *reinterpret_cast<const float4*>(row + channel);
  const float2 rest = *reinterpret_cast<const float2*>(row + K::kValueChannels);
  return {rest.x, rest.y, {sums.x, sums.y, sums.z, sums.w}};
}

template <class K>
KJ_FN void store_output(const K& k, QueryRow<K> row, int channel, SoftmaxState<4> state) {
  state.finish(k, row, channel == 0);
  store_pack<lesser(K::kOutWidth, 4), 4>(
      k.out().at(row.token, row.head, channel), k.out().stride[2], 4,
      make_pack<typename K::Query>([&](int i) { return state.sums[i % 4]; }));
}
