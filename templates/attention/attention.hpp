#pragma once

#include "base/functions.hpp"
#include "kv/kv_cache.hpp"

// What every attention kernel shares: which keys a query sees, and what its logits are. Lengths, starts and
// the table's entries may hold anything, so kernels read them only through these functions.
//
// Attention::begin (compiler/ops/attention/launches.cpp) gives a launch K these members:
//   q(), out()               [T, kHeads, kChannels] and [T, kHeads, kValueChannels], of type Query. Aligned
//                            runs have kQueryWidth and kOutWidth elements
//   keys(), values()         caches as in kv/kv_cache.hpp, of the types Keys and Values, each with kChannels
//                            and kWidth. With kLatent both are K's. Query head h reads their head h / kGroup
//   block_table(), seq_lens(), and under kHasStarts, kHasSinks and kHasLse: q_starts(), sinks(), lse()
//   kSoftmaxScale, kCausal, kWindow (0 for none), kBatchInvariant, kHasScore, kHasMask

constexpr int kLongestSequence = 1 << 30;  // Rows and the window have this bound too, so no int overflows.

KJ_FN float minus_infinity() { return float_of(0xff800000); }

// Rows of q, or positions of keys. It is empty unless begin < end.
struct Range {
  int begin, end;

  KJ_FN bool holds(int index) const { return index >= begin && index < end; }
};

struct Sequence {
  Range rows;  // Within q, and never reversed.
  int length;  // Places the queries.
  int keys;    // The length, as far as the table reaches.

  // Negative if the sequence has more rows than tokens.
  KJ_FN int position(int row) const { return length - (rows.end - row); }
};

template <class K>
KJ_FN int sequence_count(const K& k) {
  return k.seq_lens().shape[0];
}

// `index` may be the number of sequences, whose first row is where the last one ends.
template <class K>
KJ_FN int first_row(const K& k, int index) {
  i64 start = index;
  if constexpr (K::kHasStarts) start = *k.q_starts().at(index);
  return clamp<i64>(start, 0, k.q().shape[0]);
}

template <class K>
KJ_FN Sequence sequence_at(const K& k, int index) {
  const int begin = first_row(k, index), end = greater(begin, first_row(k, index + 1));
  const int length = clamp<i64>(*k.seq_lens().at(index), 0, kLongestSequence);
  return {{begin, end}, length, int(lesser<i64>(length, k.block_table().shape[1] * K::Keys::kBlockSize))};
}

// Each of these rows is in a sequence, even if the starts decrease somewhere. The others are padding.
template <class K>
KJ_FN Range rows_in_sequences(const K& k) {
  return {first_row(k, 0), first_row(k, sequence_count(k))};
}

// The index of a sequence that holds `row`; -1 for padding.
template <class K>
KJ_FN int sequence_of_row(const K& k, int row) {
  if (!rows_in_sequences(k).holds(row)) return -1;
  if constexpr (!K::kHasStarts) return row;
  int low = 0, high = sequence_count(k);
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    (first_row(k, middle) <= row ? low : high) = middle;
  }
  return low;
}

// The keys that the length, kCausal and kWindow leave to a query. Neither end falls as q_pos grows.
template <class K>
KJ_FN Range keys_in_reach(const Sequence& sequence, int q_pos) {
  return {K::kWindow != 0 ? clamp(q_pos - K::kWindow + 1, 0, sequence.keys) : 0,
          K::kCausal ? clamp(q_pos + 1, 0, sequence.keys) : sequence.keys};
}

// Where a key in [0, Sequence::keys) lies. It is not live if its block is outside the cache: it is hidden.
template <class K>
KJ_FN Slot slot_of_key(const K& k, int sequence, int kv_pos) {
  constexpr u32 kBlockSize = K::Keys::kBlockSize;
  const i64 block = *k.block_table().at(sequence, u32(kv_pos) / kBlockSize);
  return {block, int(u32(kv_pos) % kBlockSize), u64(block) < u64(k.keys().cache().shape[0])};
}

// What the codes of a slot's head are multiplied by.
template <class P>
KJ_FN float cache_scale(const P& part, Slot slot, int kv_head) {
  if constexpr (P::kScales != Scales::none) {
    if (slot.live) return *scale_at(part, slot, kv_head);
  }
  return 1;
}

// The names of `score` and `mask`: s, q_pos, kv_pos, and then the inputs of one row and head. Functions take
// it by value and fill in the first three, so that only the inputs stay in registers.
template <class K>
struct Variables {
  float slot[K::kValues];
};

template <class K>
KJ_FN Variables<K> load_inputs(const K& k, int row, int head) {
  Variables<K> variables{};
  k.for_each_input([&](int slot, auto view, auto) { variables.slot[slot] = widen(*view.at(row, head)); });
  return variables;
}

// The logit, where s is q · k times kSoftmaxScale.
template <class K>
KJ_FN float score(Variables<K> variables, float s, int q_pos, int kv_pos) {
  if constexpr (K::kHasScore) {
    variables.slot[0] = s, variables.slot[1] = q_pos, variables.slot[2] = kv_pos;
    return K::evaluate_score(variables.slot);
  }
  return s;
}

// By the user's mask alone.
template <class K>
KJ_FN bool unmasked(Variables<K> variables, int q_pos, int kv_pos) {
  if constexpr (K::kHasMask) {
    variables.slot[1] = q_pos, variables.slot[2] = kv_pos;
    return K::evaluate_mask(variables.slot) != 0;
  }
  return true;
}

// By everything but the key's block.
template <class K>
KJ_FN bool visible(const Variables<K>& variables, const Sequence& sequence, int q_pos, int kv_pos) {
  return keys_in_reach<K>(sequence, q_pos).holds(kv_pos) && unmasked(variables, q_pos, kv_pos);
}

// One more logit of each softmax, with no value. A row that sees no key has it as its lse.
template <class K>
KJ_FN float sink_logit(const K& k, int head) {
  if constexpr (K::kHasSinks) return *k.sinks().at(head);
  return minus_infinity();
}

// exp(logit - largest), which is 0 for a hidden key even while all keys so far are hidden.
KJ_FN float softmax_weight(float logit, float largest) {
  return logit == minus_infinity() ? 0 : fn::exp(logit - largest);
}

// A row's head, for kernels that take one at a time. Padding has no keys in reach.
template <class K>
struct QueryHead {
  int row, head, kv_head, sequence, position = 0;
  Range reach = {0, 0};
  Variables<K> inputs;

  KJ_FN QueryHead(const K& k, i64 item)
      : row(item / K::kHeads),
        head(item % K::kHeads),
        kv_head(head / K::kGroup),
        sequence(sequence_of_row(k, row)),
        inputs(load_inputs(k, row, head)) {
    if (sequence < 0) return;
    const Sequence holder = sequence_at(k, sequence);
    position = holder.position(row);
    reach = keys_in_reach<K>(holder, position);
  }

  // Not live if the key is hidden.
  KJ_FN Slot slot(const K& k, int kv_pos) const {
    return reach.holds(kv_pos) && unmasked(inputs, position, kv_pos) ? slot_of_key(k, sequence, kv_pos)
                                                                     : Slot{};
  }

  // `product` is of q and the key's codes.
  KJ_FN float logit(const K& k, Slot slot, int kv_pos, float product) const {
    const float s = product * cache_scale(k.keys(), slot, kv_head) * K::kSoftmaxScale;
    return slot.live ? score(inputs, s, position, kv_pos) : minus_infinity();
  }
};
