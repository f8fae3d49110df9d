#pragma once

#include "pack4/pack4.hpp"

template <class K>
void pack4(const K& k, i64 row) {
  RowPacker<K>(k, row).run();
}
