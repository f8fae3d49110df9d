#pragma once

#include "attention/cuda/attention_load.cuh"
#include "attention/cuda/attention_softmax.cuh"

// A decode warp's two products with a slice, and the layouts of their fragments. A thread has keys lane / 4
// and that plus 8, and of each eight query rows those from 2 * (lane % 4).
//
// A step is one ldmatrix: 32 bytes of 16 keys, for one or two instructions. The warps that share a head take
// the steps in turn.
template <class K>
class SliceProducts {
  using Code = typename K::Keys::Code;
  static constexpr int kTeam = K::kChannelWarps, kInStep = 2 / sizeof(Code), kStepChannels = 16 * kInStep;
  static constexpr int kKeySteps = (K::kChannels / kStepChannels + kTeam - 1) / kTeam;
  static constexpr int kValueSteps = K::kValueChannels / (kStepChannels * kTeam);
  // What a word of FP8 values has: two channels of two keys, or four keys of one channel.
  static constexpr bool kKeysMinor = K::Values::kOrder == Order::shuffled_v;
  static constexpr bool kTwoChannels = kInStep == 2 && !kKeysMinor, kFourKeys = kInStep == 2 && kKeysMinor;
  static_assert(K::kChannels % kStepChannels == 0 && K::kValueChannels % (kStepChannels * kTeam) == 0);

 public:
  static constexpr int kEights = ceil_div(K::Decode::kRows, 8), kLogits = 4 * kEights;
  static constexpr int kSums = kValueSteps * kInStep * kLogits;  // As the logits, for each 16 channels.

  // Permutes the bytes of the values' words, so that they pair by channel and dead keys give zeros.
  struct Selectors {
    u32 of_half[2] = {kTwoChannels ? 0x3120 : 0x3210, kTwoChannels ? 0x3120 : 0x3210};

    KJ_FN void keep_only(u32 live) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int half = i / 4, byte = i % 4, source = kTwoChannels ? byte % 2 * 2 + byte / 2 : byte;
        const u32 key = kFourKeys ? lane() % 4 * 4 + source : 8 * half + lane() % 4 * 2 + source / 2;
        if (!(live >> key & 1)) of_half[half] ^= (source ^ 4) << 4 * byte;  // 4 picks a zero.
      }
    }
  };

  KJ_FN explicit SliceProducts(u32 member) : member(member) {}

  // The keys take the order in which a lane gets their values.
  KJ_FN static u32 key_of(u32 row) { return kFourKeys ? row % 8 / 2 * 4 + row / 8 * 2 + row % 2 : row; }

  // In the order in which ldmatrix gives a lane the keys' channels.
  KJ_FN void take_queries(int eight, const Wide<K>* row) {
#pragma unroll
    for (int i = 0; i < kKeySteps * kInStep; ++i) {
      const int first = has_key_step(i / kInStep) ? first_channel(i / kInStep) : 0;
      const u32* words = reinterpret_cast<const u32*>(row + first + i % kInStep * 16) + lane() % 4 * kInStep;
      const uint2 both = kInStep == 2 ? *reinterpret_cast<const uint2*>(words) : uint2{words[0], words[4]};
      queries[eight][2 * i] = both.x, queries[eight][2 * i + 1] = both.y;
    }
  }

  // Adds to the logits of kCount slices, which lie `pitch` bytes apart.
  template <int kCount>
  KJ_FN void multiply_keys(u32 keys, u32 pitch, float* logits) const {
#pragma unroll
    for (int i = 0; i < kKeySteps * kCount; ++i) {
      const int step = i / kCount, slice = i % kCount;
      if (!has_key_step(step)) continue;
      u32 words[4], left[4];
      load_matrices(words, address_of<K::kKeySpan>(keys + slice * pitch, step));
#pragma unroll
      for (int half = 0; half < kInStep; ++half) {
#pragma unroll
        for (int j = 0; j < 4; ++j)
          left[j] = kInStep == 1 ? words[j] : widen_pair<Code>(words[2 * half + j % 2], j / 2);
#pragma unroll
        for (int eight = 0; eight < kEights; ++eight)
          K::mma(&logits[slice * kLogits + 4 * eight], left, &queries[eight][2 * (step * kInStep + half)]);
      }
    }
  }

  KJ_FN void add_values(u32 values, const Selectors& selectors, const u32* weights,
                        float (&sums)[kSums]) const {
#pragma unroll
    for (int step = 0; step < kValueSteps; ++step) {
      u32 words[4], left[4];
      if constexpr (kKeysMinor) {
        const u32 row =
            kFourKeys ? lane() : lane() / 8 % 2 * K::kValueChannels + lane() / 16 * 8 + lane() % 8;
        load_matrices(words, values + 16 * (first_channel(step) + row));
      } else {
        load_matrices<true>(words, address_of<K::kValueSpan>(values, step));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        asm("prmt.b32 %0, %0, 0, %1;" : "+r"(words[i]) : "r"(selectors.of_half[i % 2]));
#pragma unroll
      for (int half = 0; half < kInStep; ++half) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if constexpr (kInStep == 1) left[i] = words[i % 2 * 2 + i / 2];
          if constexpr (kTwoChannels) left[i] = widen_pair<Code>(words[2 * half + i / 2], i % 2);
          if constexpr (kFourKeys) left[i] = widen_pair<Code>(words[2 * half + i % 2], i / 2);
        }
#pragma unroll
        for (int eight = 0; eight < kEights; ++eight)
          K::mma(&sums[(step * kInStep + half) * kLogits + 4 * eight], left, &weights[2 * eight]);
      }
    }
  }

  // The sums of the thread's i-th row.
  KJ_FN void store_sums(const float (&sums)[kSums], int i, float scale, float* row) const {
#pragma unroll
    for (int block = 0; block < kValueSteps * kInStep; ++block) {
      const float* sum = &sums[block * kLogits + i / 2 * 4 + i % 2];
      float* to = row + first_channel(block / kInStep) + block % kInStep * 16;
      if constexpr (kTwoChannels) {
        reinterpret_cast<float2*>(to)[lane() / 4] = {sum[0] * scale, sum[2] * scale};
      } else {
        to[lane() / 4] = sum[0] * scale, to[lane() / 4 + 8] = sum[2] * scale;
      }
    }
  }

 private:
  KJ_FN static u32 lane() { return threadIdx.x % 32; }
  KJ_FN int first_channel(int step) const { return (step * kTeam + member) * kStepChannels; }
  KJ_FN bool has_key_step(int step) const {
    return (step + 1) * kTeam * kStepChannels <= K::kChannels || first_channel(step) < K::kChannels;
  }

  template <int kSpan>
  KJ_FN u32 address_of(u32 slice, int step) const {
    const u32 first = offset_in_slice<kSpan>(key_of(lane() % 16), member * 32 + lane() / 16 * 16);
    const u32 byte = step * kTeam * 32;
    return slice + (first ^ byte % kSpan) + byte / kSpan * kSlice * kSpan;
  }

  const u32 member;
  u32 queries[kEights][kKeySteps * kInStep * 2];
};
