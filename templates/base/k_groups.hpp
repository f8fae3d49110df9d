#pragma once

#include "base/base.hpp"

// Groups that divide the summed axis. Quantize spreads them out, so that each begins a slot of its own: no
// scale, and no step of a GEMM, then spans two groups. Group g begins in slot start / kSlot + g, which leaves
// each enough room and needs no running total.
constexpr int kSlot = 128;

struct KGroup {
  i64 start, size;  // Before they are spread out.
  i64 first_slot;
};

// Whatever `ends` holds, the group lies within `length`.
template <class Ends>
KJ_FN KGroup k_group(const Ends& ends, i64 group, i64 length) {
  const i64 start = group == 0 ? 0 : clamp<i64>(*ends.at(group - 1), 0, length);
  return {start, clamp<i64>(*ends.at(group), start, length) - start, start / kSlot + group};
}

// The last group that begins in this slot or before it.
template <class Ends>
KJ_FN KGroup k_group_at(const Ends& ends, i64 slot, i64 length) {
  i64 low = 0;
  for (i64 count = ends.shape[0]; count > 1; count -= count / 2) {
    if (k_group(ends, low + count / 2, length).first_slot <= slot) low += count / 2;
  }
  return k_group(ends, low, length);
}
