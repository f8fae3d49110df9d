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

// Up to kRun neighbours in a row of the output. Opening it reads what they hold, if that is added to.
template <class K, int kRun>
struct OutRun {
  static constexpr int kWidth = lesser(K::kOutWidth, kRun);
  typename K::Out* to;
  int count;
  Pack<typename K::Out> held;

  KJ_FN void open(const K& k, typename K::Out* first, int wanted) {
    to = first, count = wanted;
    if constexpr (K::kAccumulate) held = load_pack<kWidth, kRun>(to, k.out().stride[2], count);
  }

  KJ_FN void store(const K& k, const float* values) const {
    Pack<typename K::Out> pack;
    const auto value = [&](int i) {
      return i >= kRun ? 0 : K::kAccumulate ? values[i] + held[i] : values[i];
    };
#pragma unroll
    for (int i = 0; i < kRun; i += pack.kPerWord) {
      if constexpr (pack.kPerWord == 1) pack.word[i] = bits_of(value(i));
      if constexpr (pack.kPerWord == 2)
        pack.word[i / 2] = narrow_pair<typename K::Out>(value(i), value(i + 1));
    }
    store_pack<kWidth, kRun>(to, k.out().stride[2], count, pack);
  }
};

// Straight from the registers: for any strides, type and edge.
template <class K>
KJ_FN void store_slab(const K& k, const Tile& tile, const Sums<K>& sums, int slab) {
  constexpr int kRun = K::kSwap ? 1 : 2;
  constexpr int kCount = Sums<K>::kCount;
  constexpr int kBatch = kCount % 16 == 0 ? 16 : lesser(kCount, 8);  // Their loads are in flight together.
  const auto out = k.out();
  const int m = tile.m + (K::kSwap ? sums.right(0) : sums.left(slab, 0));
  const int n = tile.n + (K::kSwap ? sums.left(slab, 0) : sums.right(0));
  auto* corner = out.at(tile.batch, m, n);
  const int rows_left = tile.m_end - m, cols_left = tile.n_end - n;
#pragma unroll
  for (int first = 0; first < kCount; first += kBatch) {
    OutRun<K, kRun> runs[kBatch / kRun];
#pragma unroll
    for (int i = first; i < first + kBatch; i += kRun) {
      const int left = i / 2 % 2 * 8, right = i / 4 * 8 + i % 2;  // From the thread's first sum.
      const int row = K::kSwap ? right : left, col = K::kSwap ? left : right;
      runs[(i - first) / kRun].open(k, corner + row * out.stride[1] + col * out.stride[2],
                                    row < rows_left ? cols_left - col : 0);
    }
#pragma unroll
    for (int i = 0; i < kBatch; i += kRun) runs[i / kRun].store(k, &sums.value[slab][first + i]);
  }
}
