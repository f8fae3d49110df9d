#pragma once

#include "base/cuda/grid.cuh"
#include "base/cuda/pack.cuh"
#include "quantize/dequantize.hpp"

// A thread takes K::kHeld runs, a block's width apart, so that its loads are in flight together.
template <class K>
KJ_FN void dequantize(const K& k) {
  wait_for_predecessor();  // No signal. A GEMM may read these as its weights before its own wait.
  for (i64 item = blockIdx.x; item * K::kThreads * K::kHeld < k.runs(); item += gridDim.x) {
    const i64 first = item * K::kThreads * K::kHeld + threadIdx.x;
    Pack<typename K::In> codes[K::kHeld];
    float scales[K::kHeld][kPack];
#pragma unroll
    for (int h = 0; h < K::kHeld; ++h) {
      const DequantizeRun<K> run(k, first + h * K::kThreads);
      const i64 count = first + h * K::kThreads < k.runs() ? run.count : 0;
      codes[h] = load_pack<K::kLoadWidth>(run.q, k.q().stride[3], count);
#pragma unroll
      for (int i = 0; i < kPack; ++i) {
        const bool shared = i > 0 && K::kBlockCols % kPack == 0;
        scales[h][i] = shared ? scales[h][0] : i < count ? run.scale(k, i) : 0;
      }
    }
#pragma unroll
    for (int h = 0; h < K::kHeld; ++h) {
      if (first + h * K::kThreads >= k.runs()) break;
      const DequantizeRun<K> run(k, first + h * K::kThreads);
      const auto values = make_pack<typename K::Out>([&](int i) { return codes[h][i] * scales[h][i]; });
      store_pack<K::kStoreWidth>(run.out, k.out().stride[3], run.count, values);
    }
  }
}
