#pragma once

#include "moe/moe.hpp"

template <class K>
KJ_FN void sort_choices(const K& k) {
  int next[K::kExperts] = {};
  for (int choice = 0; choice < choices(k); ++choice) {
    if (const int expert = expert_of(k, choice); expert >= 0) ++next[expert];
  }
  for (int expert = 0, start = 0; expert < K::kExperts; start += *k.counts().at(expert++)) {
    *k.counts().at(expert) = next[expert];
    next[expert] = start;
  }
  for (int choice = 0; choice < choices(k); ++choice) {
    const int expert = expert_of(k, choice);
    store_place(k, choice, expert < 0 ? -1 : next[expert]++);
  }
}
