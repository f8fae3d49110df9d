#pragma once

#include "gemm/gemm.hpp"

template <class K>
void gemm_count_rows(const K& k, i64 /*item*/) {
  store_total_rows(k);
}
