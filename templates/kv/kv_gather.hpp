#pragma once

#include "kv/kv_cache.hpp"

// Where a row of the output comes from. Outputs are seen as [sequences, tokens, heads, D], and a
// flat one as a single sequence.
enum class Lookup { slots, padded_sequences, packed_sequences };

// The last sequence that starts at or before `row`, which passes over empty ones; -1 if there is none.
template <class K>
KJ_FN i64 sequence_holding(const K& k, i64 row) {
  i64 low = 0, high = k.seq_starts().shape[0];
  while (low < high) {
    const i64 middle = (low + high) / 2;
    if (*k.seq_starts().at(middle) <= row) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low - 1;
}

// Negative if the row has no token. Lengths, starts and the table's entries may hold anything.
template <class K, class P>
KJ_FN i64 slot_of_row(const K& k, const P& part, i64 sequence, i64 token) {
  if constexpr (K::kLookup == Lookup::slots) {
    return *k.slots().at(token);
  } else {
    if constexpr (K::kLookup == Lookup::packed_sequences) {
      sequence = sequence_holding(k, token);
      if (sequence < 0) return -1;
      token = i64(u64(token) - u64(i64(*k.seq_starts().at(sequence))));
    }
    const u64 column = u64(token) / P::kBlockSize;
    if (column >= u64(k.block_table().shape[1]) || token >= *k.seq_lens().at(sequence)) return -1;
    const i64 block = *k.block_table().at(sequence, column);
    return u64(block) < u64(part.cache().shape[0]) ? block * P::kBlockSize + token % P::kBlockSize : -1;
  }
}

template <class P>
struct GatheredRow {
  i64 sequence = 0, token;
  Slot slot;

  template <class K>
  KJ_FN GatheredRow(const K& k, const P& part, i64 row) : token(row) {
    if constexpr (K::kLookup == Lookup::padded_sequences) {
      token = peel(row, part.out().shape[1]);
      sequence = row;
    }
    slot = locate_slot(part, slot_of_row(k, part, sequence, token));
  }

  KJ_FN float scale(const P& part, int head) const {
    if constexpr (P::kScales != Scales::none) {
      if (slot.live) return *scale_at(part, slot, head);
    }
    return 1;
  }
};
