#pragma once

#include "base/cuda/grid.cuh"
#include "gemm/gemm.hpp"

template <class K>
KJ_FN void gemm_count_rows(const K& k) {
  begin_after_predecessor(k);
  store_total_rows(k);
}
