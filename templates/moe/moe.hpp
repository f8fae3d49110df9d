#pragma once

#include "base/formats.hpp"

// A choice is one element of `ids`, counted row by row. Its place is its row among the routed rows, which are
// sorted by expert, or -1 if it has no expert here. A place's source is its token. Places vary from run to
// run, so the planner keeps to GEMM tiles under which that changes no bit.

template <class K>
KJ_FN int choices(const K& k) {
  return k.ids().shape[0] * K::kTopK;
}

// An index of the weights, or -1, whatever `ids` and `expert_map` hold. The choice must exist: a test for
// that would keep the loads of several choices from being in flight together.
template <class K>
KJ_FN int expert_of(const K& k, u32 choice) {
  i64 id = *k.ids().at(choice / K::kTopK, choice % K::kTopK);
  if constexpr (K::kHasMap) id = u64(id) < u64(k.expert_map().shape[0]) ? *k.expert_map().at(id) : -1;
  return u64(id) < K::kExperts ? id : -1;
}

template <class K>
KJ_FN void store_place(const K& k, int choice, int place) {
  k.places().data[choice] = place;
  if (place >= 0) *k.sources().at(place) = choice / K::kTopK;
}
