#pragma once

#include "attention/cuda/attention_state.cuh"
#include "base/cuda/shared_memory.cuh"

// Joins the parts of the runs that were cut, in a fixed order, and gives the rows of no sequence their zeros.
// Each of a run's n parts has S::kMergeBlocks blocks, which take an n-th of its outputs from all n. So every
// block has about as much to read, however the runs were cut.

template <class K, class S>
KJ_FN void merge_share(const K& k, const Partial<K, S>* partials, const Part& part, u32 block) {
  constexpr u32 kAcross = K::kValueChannels / 4, kTogether = 4;  // Loads in flight.
  auto& passed = shared_as<SoftmaxState<4>[K::kThreads][1], K::kSharedBytes>();
  const Partial<K, S>* first = partials + part.partial - partials->distance(part.number);
  const u32 outputs = S::kHeads * part.rows * kAcross, blocks = part.count * S::kMergeBlocks;
  // A team of threads divides an output's parts. Neighbouring threads have neighbouring outputs.
  const u32 team_bits = lesser(32 - __clz((part.count - 1) / kTogether), 5), team = 1 << team_bits;
  const u32 teams = K::kThreads >> team_bits, member = threadIdx.x * team / K::kThreads;
#pragma unroll 1
  for (u32 begin = (part.number * S::kMergeBlocks + block) * teams; begin < outputs;
       begin += blocks * teams) {
    const u32 output = begin + (threadIdx.x & (teams - 1)), index = lesser(output, outputs - 1) / kAcross;
    const u32 head = index % S::kHeads, row = index / S::kHeads, channel = output % kAcross * 4;
    SoftmaxState<4> state;
#pragma unroll 1
    for (int next = 0; next < part.count; next += kTogether * team) {
      SoftmaxState<4> others[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        const int number = next + i * team + member;
        others[i] =
            load_state<K>(first[first->distance(lesser(number, part.count - 1))].states[head][row], channel);
        if (number >= part.count) others[i].reference = minus_infinity();
      }
      __syncwarp();  // Or ptxas loads the sums only once the references have come.
      state.merge(others);
    }
    __syncthreads();  // The last round's have been read.
#pragma unroll 1
    for (u32 half = K::kThreads / 2; half >= teams; half /= 2) {
      if (threadIdx.x >= half && threadIdx.x < 2 * half) passed[threadIdx.x][0] = state;
      __syncthreads();
      if (threadIdx.x < half) state.merge(passed[threadIdx.x + half]);
    }
    if (member == 0 && output < outputs)
      store_output(k, QueryRow<K>(part, part.kv_head + head, row), channel, state);
  }
}

template <class K, class S>
KJ_FN void merge_parts(const K& k, const S& shape) {
  const auto* partials = Partial<K, S>::all(shape);
#pragma unroll 1
  for (u32 item = blockIdx.x; item < shape.partial_count() * S::kMergeBlocks; item += gridDim.x) {
    const Part part = partials[item / S::kMergeBlocks].part;
    const bool is_used = item < partials->used * S::kMergeBlocks;
    __syncwarp();  // All those loads are then in flight together.
    if (is_used && part.count > 1) merge_share(k, partials, part, item % S::kMergeBlocks);
    if (!is_used) return;
  }
}

template <class K>
KJ_FN void clear_padding(const K& k, Range used) {
  constexpr u32 kAcross = K::kValueChannels / 4;
  const i64 count = greater(used.end - used.begin, 0),
            outputs = (k.q().shape[0] - count) * K::kHeads * kAcross;
#pragma unroll 1
  for (i64 i = blockIdx.x * K::kThreads + threadIdx.x; i < outputs; i += gridDim.x * K::kThreads) {
    const u32 index = u64(i) / kAcross, token = index / K::kHeads;
    store_output(k, QueryRow<K>(token < used.begin ? token : token + count, index % K::kHeads),
                 u64(i) % kAcross * 4, {});
  }
}

template <class K>
KJ_FN void attention_merge(const K& k) {
  const Range used = rows_in_sequences(k);  // The kernel before lets this one start only once they are final.
  begin_after_predecessor(k);
  if constexpr (K::kDecodes) merge_parts(k, k.decode());
  if constexpr (K::kPrefills) merge_parts(k, k.prefill());
  clear_padding(k, used);
}
