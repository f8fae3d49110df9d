#pragma once

#include "quantize/dequantize.hpp"

template <class K>
void dequantize(const K& k, i64 index) {
  const DequantizeRun<K> run(k, index);
  for (i64 i = 0; i < run.count; ++i) {
    run.out[i * k.out().stride[3]] =
        narrow<typename K::Out>(widen(run.q[i * k.q().stride[3]]) * run.scale(k, i));
  }
}
