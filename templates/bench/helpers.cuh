#pragma once

#include "base/cuda/grid.cuh"
#include "base/cuda/pack.cuh"
#include "base/functions.hpp"
#include "base/norm.hpp"
#include "bench/arguments.hpp"

// The benchmark's own kernels: random data, references, the copy that memory-bound ops are held to, and the
// unfused layers that fused ones are.

#define KJ_KERNEL extern "C" __global__ void __launch_bounds__(256)

template <class Visit>
KJ_FN void with_element(bench::Numbers numbers, i64 i, Visit visit) {
  void* data = const_cast<void*>(numbers.data);
  if (numbers.dtype == 0) visit(static_cast<f32*>(data)[i]);
  if (numbers.dtype == 1) visit(static_cast<f16*>(data)[i]);
  if (numbers.dtype == 2) visit(static_cast<bf16*>(data)[i]);
  if (numbers.dtype == 3) visit(static_cast<e4m3*>(data)[i]);
  if (numbers.dtype == 4) visit(static_cast<e5m2*>(data)[i]);
}

KJ_FN float value_at(bench::Numbers numbers, i64 i) {
  float value = 0;
  with_element(numbers, i, [&](auto element) { value = widen(element); });
  return value;
}

KJ_FN i64 thread_index() { return i64(blockIdx.x) * 256 + threadIdx.x; }

// Stands for a generated argument struct. The signal does nothing to a successor launched without overlap.
struct Overlapping {
  bool overlap = true;
};

KJ_KERNEL nothing() {}

// Keeps its SM, by the shared memory that it is launched with, until the host lets go or its patience ends.
KJ_KERNEL hold(volatile bench::Hold* state, i64 most_clocks) {
  if (threadIdx.x != 0) return;
  state->holding[blockIdx.x] = 1;
  // Seldom: many SMs that keep reading the host's memory slow every other kernel, by up to 60 times.
  for (const i64 start = clock64(); !state->released; __nanosleep(1000000)) {
    if (clock64() - start < most_clocks) continue;
    state->gave_up = 1;
    return;
  }
}

// Nearly normal: the sum of four uniform numbers from a hash of the index.
KJ_KERNEL fill(bench::Numbers to, i64 count, u64 seed, float mean, float deviation) {
  for (i64 i = thread_index(); i < count; i += i64(gridDim.x) * 256) {
    u64 bits = i + (seed << 40);
    for (int round = 0; round < 3; ++round) bits = (bits ^ bits >> 31) * 0x9e3779b97f4a7c15;
    const int sum = u16(bits) + u16(bits >> 16) + u16(bits >> 32) + u16(bits >> 48);
    const float value = mean + deviation * (sum - 131070) / 37837;
    with_element(to, i, [&]<class T>(T& element) { element = narrow<T>(value); });
  }
}

KJ_KERNEL copy(uint4* to, const uint4* from, i64 count) {
  begin_after_predecessor(Overlapping{});
  if (thread_index() < count) to[thread_index()] = from[thread_index()];
}

// A block for each row, which it reads once.
KJ_KERNEL rms_norm(const bf16* x, const bf16* weight, bf16* out) {
  constexpr int kStride = 256 * kPack, kHeld = bench::kNormColumns / kStride;
  const i64 col = threadIdx.x * kPack, first = i64(blockIdx.x) * bench::kNormColumns + col;
  begin_after_predecessor(Overlapping{});
  Pack<bf16> held[kHeld], weights[kHeld];
#pragma unroll
  for (int h = 0; h < kHeld; ++h) {
    held[h] = load_pack<kPack>(x + first + h * kStride, 1, kPack);
    weights[h] = load_pack<kPack>(weight + col + h * kStride, 1, kPack);
  }
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kHeld * kPack; ++i)
    squares = fused(held[i / kPack][i % kPack], held[i / kPack][i % kPack], squares);
  const float inverse = inverse_rms(group_sum<256, 256>(squares), bench::kNormColumns, 1e-6f);
#pragma unroll
  for (int h = 0; h < kHeld; ++h) {
    store_pack<kPack>(out + first + h * kStride, 1, kPack,
                      make_pack<bf16>([&](int i) { return held[h][i] * inverse * weights[h][i]; }));
  }
}

KJ_KERNEL swiglu_rows(const bf16* gate_and_up, bf16* out, u32 packs, u32 packs_across) {
  begin_after_predecessor(Overlapping{});
  const u32 pack = thread_index();
  if (pack >= packs) return;
  const bf16* from = gate_and_up + i64(pack + pack / packs_across * packs_across) * kPack;
  const auto gate = load_pack<kPack>(from, 1, kPack),
             up = load_pack<kPack>(from + packs_across * kPack, 1, kPack);
  store_pack<kPack>(out + i64(pack) * kPack, 1, kPack,
                    make_pack<bf16>([&](int i) { return fn::silu(gate[i]) * up[i]; }));
}

KJ_KERNEL reference_add(const bf16* x, const bf16* y, bf16* out, i64 count) {
  const i64 i = thread_index();
  if (i < count) out[i] = narrow<bf16>(widen(x[i]) + widen(y[i]));
}

// By the definition, since fn::gelu_tanh is what it checks.
KJ_KERNEL reference_gelu_tanh(const bf16* x, bf16* out, i64 count) {
  const i64 i = thread_index();
  if (i >= count) return;
  const float a = widen(x[i]);
  out[i] = narrow<bf16>(a / 2 * (1 + tanhf(0.797884561f * (a + 0.044715f * a * a * a))));
}

KJ_KERNEL compare(bench::Numbers got, bench::Numbers want, i64 count, float rtol, bench::Sums* sums) {
  double errors = 0, wants = 0;
  u32 worst = 0;
  for (i64 i = thread_index(); i < count; i += i64(gridDim.x) * 256) {
    const float wanted = value_at(want, i), error = fabsf(value_at(got, i) - wanted);
    errors += double(error) * error;
    wants += double(wanted) * wanted;
    if (!(error <= rtol * fabsf(wanted))) worst = max(worst, bits_of(error - rtol * fabsf(wanted)));
  }
  atomicAdd(&sums->error_squared, errors);
  atomicAdd(&sums->want_squared, wants);
  atomicMax(&sums->worst_excess, worst);
}

// Plain float32 on the CUDA cores, with each element scaled before it is multiplied. A block takes 64x64.
KJ_KERNEL reference_gemm(bench::Factor a, bench::Factor b, i64 depth, float* out) {
  __shared__ float tiles[2][32][65];
  i64 index = blockIdx.x;
  const i64 n0 = peel(index, ceil_div(b.rows, 64)) * 64, m0 = peel(index, ceil_div(a.rows, 64)) * 64,
            batch = index;
  const auto stage = [&](const bench::Factor& f, i64 first_row, i64 k, float(&tile)[32][65]) {
    for (int r = threadIdx.x / 32; r < 64; r += 8) {
      const i64 row = first_row + r;
      float value = 0;
      if (row < f.rows && k < depth) {
        const i64 scale = batch * f.scale_stride[0] + u32(row) / u32(f.block_rows) * f.scale_stride[1] +
                          u32(k) / u32(f.block_cols) * f.scale_stride[2];
        value = value_at(f.codes, (batch * f.rows + row) * depth + k) * f.scales[scale];
      }
      tile[threadIdx.x % 32][r] = value;
    }
  };
  const int m = threadIdx.x / 16, n = threadIdx.x % 16;
  float sums[16] = {};
  for (i64 k0 = 0; k0 < depth; k0 += 32) {
    stage(a, m0, k0 + threadIdx.x % 32, tiles[0]);
    stage(b, n0, k0 + threadIdx.x % 32, tiles[1]);
    __syncthreads();
    for (int k = 0; k < 32; ++k) {
#pragma unroll
      for (int i = 0; i < 16; ++i)
        sums[i] = fused(tiles[0][k][m + i / 4 * 16], tiles[1][k][n + i % 4 * 16], sums[i]);
    }
    __syncthreads();
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const i64 row = m0 + m + i / 4 * 16, col = n0 + n + i % 4 * 16;
    if (row < a.rows && col < b.rows) out[(batch * a.rows + row) * b.rows + col] = sums[i];
  }
}
