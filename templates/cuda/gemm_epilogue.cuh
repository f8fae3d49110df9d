#pragma once

#include "cuda/gemm_sums.cuh"
#include "cuda/pack.cuh"

// The scales that cover all of K, and the bias. They are loaded before the mainloop, which hides their
// latency.
template <class K>
class OuterTerms {
  static constexpr int kColumns = Right<K>::kTile, kPerThread = (kColumns + 127) / 128;
  static constexpr bool kScaleByColumn = !Right<K>::kBlockScaled && Right<K>::kScaleRows != 0;
  static constexpr bool kBiasByColumn = K::kHasBias && !K::kSwap;

 public:
  // Terms that vary by column are loaded once by the warpgroup, and passed round here.
  struct alignas(8) Exchange {
    float scale[kScaleByColumn ? kColumns : 1], bias[kBiasByColumn ? kColumns : 1];
  };

  KJ_FN OuterTerms(const K& k, const Tile& tile) {
#pragma unroll
    for (int i = 0; i < 2 * K::kSlabs; ++i) left_[i] = load<Left<K>>(k, tile, Sums<K>::left(i / 2, i * 2));
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) right_[i] = load<Right<K>>(k, tile, threadIdx.x % 128 + 128 * i);
  }

  KJ_FN void apply(Sums<K>& sums, Exchange& exchange) const {
    if constexpr (kScaleByColumn || kBiasByColumn) {
      sync_threads(1 + threadIdx.x / 128, 128);  // The last tile's have been read.
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        const int column = threadIdx.x % 128 + 128 * i;
        if (kScaleByColumn && column < kColumns) exchange.scale[column] = right_[i].scale;
        if (kBiasByColumn && column < kColumns) exchange.bias[column] = widen(right_[i].bias);
      }
      sync_threads(1 + threadIdx.x / 128, 128);
    }
    sums.for_each([&](float& sum, int slab, int i) {
      const Terms& left = left_[slab * 2 + i / 2 % 2];
      const float right_scale = kScaleByColumn ? exchange.scale[sums.right(i)] : right_[0].scale;
      const float bias = kBiasByColumn ? exchange.bias[sums.right(i)] : widen(left.bias);
      sum = K::kSwap ? finish<K>(sum, right_scale, left.scale, bias)
                     : finish<K>(sum, left.scale, right_scale, bias);
    });
  }

 private:
  struct Terms {
    float scale;
    typename K::Bias bias;
  };

  template <class Side>
  KJ_FN static Terms load(const K& k, const Tile& tile, int offset) {
    Terms terms{};
    if constexpr (!Side::kBlockScaled) terms.scale = *Side::scale(k, tile.batch, tile.row<Side>(offset), 0);
    if constexpr (Side::kIsB && K::kHasBias) {
      // Of the blocks that split K, one adds it.
      if (TileWalk<K>::rank() % K::kSplit == 0) terms.bias = *k.bias().at(tile.batch, tile.row<Side>(offset));
    }
    return terms;
  }

  Terms left_[2 * K::kSlabs], right_[kPerThread];
};

// Up to kCount neighbours in row m of the output, from column n on.
template <int kCount, class K>
KJ_FN void store_run(const K& k, const Tile& tile, int m, int n, const float* values) {
  constexpr int kWidth = lesser(K::kOutWidth, kCount);
  const auto out = k.out();
  auto* to = out.at(tile.batch, m, n);
  const int count = m < tile.m_end ? min(tile.n_end - n, kCount) : 0;
  Pack<typename K::Out> held{};
  if constexpr (K::kAccumulate) held = load_pack<kWidth, kCount>(to, out.stride[2], count);
  store_pack<kWidth, kCount>(to, out.stride[2], count, make_pack<typename K::Out>([&](int i) {
                               return i >= kCount ? 0 : K::kAccumulate ? values[i] + held[i] : values[i];
                             }));
}

// Straight from the registers: for any strides, type and edge.
template <class K>
KJ_FN void store_slab(const K& k, const Tile& tile, const Sums<K>& sums, int slab) {
  constexpr int kRun = K::kSwap ? 1 : 2;
#pragma unroll
  for (int i = 0; i < sums.kCount; i += kRun) {
    const int left = sums.left(slab, i), right = sums.right(i);
    store_run<kRun>(k, tile, tile.m + (K::kSwap ? right : left), tile.n + (K::kSwap ? left : right),
                    &sums.value[slab][i]);
  }
}
