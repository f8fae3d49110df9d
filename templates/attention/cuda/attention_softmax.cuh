#pragma once

#include "attention/cuda/attention_state.cuh"
#include "base/cuda/shared_memory.cuh"

// The softmax of Hopper's kernels. Logits are in powers of two, and a key's weight is 2^(logit - reference).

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

// Adds up logits whose channels were divided among the kMembers of a team, each of kThreads threads. Two sets
// of slots are enough, since nobody passes a barrier before the others have read the last set.
template <int kTeams, int kMembers, int kThreads, int kCount>
struct TeamSum {
  float4 slots[kMembers > 1 ? 2 * kTeams : 1][kMembers][kMembers > 1 ? kCount / 4 * kThreads : 1];

  KJ_FN void add_up(float (&logits)[kCount], u32 team, u32 member, u32 barrier, u32& turn) {
    if constexpr (kMembers > 1) {
      auto& set = slots[2 * team + (turn ^= 1)];
      const auto at = [](int i) { return i / 4 * kThreads + threadIdx.x % kThreads; };
#pragma unroll
      for (int i = 0; i < kCount; i += 4)
        set[member][at(i)] = {logits[i], logits[i + 1], logits[i + 2], logits[i + 3]};
      sync_threads(barrier, kMembers * kThreads);
      // All must get the same bits, so more than two add in one order.
#pragma unroll
      for (int i = 0; i < kCount * (kMembers == 2 ? 1 : kMembers); i += 4) {
        const float4 four = set[kMembers == 2 ? 1 - member : i / kCount][at(i % kCount)];
        const float terms[] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          float& sum = logits[i % kCount + j];
          sum = kMembers > 2 && i < kCount ? terms[j] : sum + terms[j];
        }
      }
    }
  }
};

// A key's own scales. That of its value joins the logit, so that the weights, which then include it, fit
// f16's range. The denominator takes it out again.
template <class K>
struct KeyScales {
  static constexpr bool kOfKey = K::Keys::kScales == Scales::computed;
  static constexpr bool kOfValue = K::Values::kScales == Scales::computed;
  float of_key = 1, of_value = 1;

  KeyScales() = default;
  KJ_FN KeyScales(const auto& notes, int head, int key) {
    if constexpr (kOfKey) of_key = notes.scales[0][head][key];
    if constexpr (kOfValue) of_value = notes.scales[1][head][key];
  }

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

  // Takes new logits, of which the i-th is in row_of(i) and awaits that row's positive factor. The references
  // move only if a weight would pass 2^15, which after the first tile is rare. Then it gives true, and the
  // sums so far must be multiplied by `fade`.
  template <int kCount>
  KJ_FN bool raise(const float (&logits)[kCount], auto row_of, auto factor_of, float (&fade)[kRows]) {
    float largest[kRows];
#pragma unroll
    for (float& logit : largest) logit = minus_infinity();
#pragma unroll
    for (int i = 0; i < kCount; ++i) largest[row_of(i)] = fmaxf(largest[row_of(i)], logits[i]);
    bool passes = false;
#pragma unroll
    for (int row = 0; row < kRows; ++row) passes |= (largest[row] *= factor_of(row)) - reference[row] > 15;
    if (!__any_sync(kAllLanes, passes)) return false;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      // The largest weight is then 2^9, which leaves f16 room for very small ones. From a huge logit
      // the rounding could take 16 instead, and the weight would overflow.
      const float top = across_lanes(largest[row], fmaxf);
      const float raised = fmaxf(reference[row], fabsf(top) < 0x1p24f ? top - 9 : top);
      fade[row] = fn::exp2(reference[row] - raised);
      reference[row] = raised, total[row] *= fade[row];
    }
    return true;
  }

  // Gives a key's weight, and adds it to the total.
  KJ_FN float weigh(int row, float logit, float factor, const auto& scales) {
    const float weight = fn::exp2(fused(logit, factor, -reference[row]));
    total[row] = scales.add_to_total(weight, total[row]);
    return weight;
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
          if (i % 16 == 0) __syncwarp();  // Or ptxas loads them all at once, and spills.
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
