#pragma once

#include "base/cuda/pack.cuh"
#include "gemm/cuda/gemm_results.cuh"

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
    for (int i = 0; i < 2 * K::kMmaTiles; ++i) left_[i] = load<Left<K>>(k, tile, Sums<K>::left(i / 2, i * 2));
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) right_[i] = load<Right<K>>(k, tile, threadIdx.x % 128 + 128 * i);
  }

  // For the whole warpgroup, ahead of apply.
  KJ_FN void share(Exchange& exchange) const {
    if constexpr (kScaleByColumn || kBiasByColumn) {
      sync_warpgroup();  // The last tile's have been read.
#pragma unroll
      for (int i = 0; i < kPerThread; ++i) {
        const int column = threadIdx.x % 128 + 128 * i;
        if (kScaleByColumn && column < kColumns) exchange.scale[column] = right_[i].scale;
        if (kBiasByColumn && column < kColumns) exchange.bias[column] = widen(right_[i].bias);
      }
      sync_warpgroup();
    }
  }

  KJ_FN void apply(Sums<K>& sums, const Exchange& exchange) const {
    sums.for_each([&](float& sum, int mma_tile, int i) {
      const Terms& left = left_[mma_tile * 2 + i / 2 % 2];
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
    const u32 b_part = tile.b_part_of<Side>(offset);
    if constexpr (!Side::kBlockScaled)
      terms.scale = Side::row_scale(k, tile.batch, tile.row<Side>(offset), b_part);
    if constexpr (Side::kIsB && K::kHasBias) {
      // Of the blocks that split K, one adds it.
      if (Cluster<K>::part() == 0 && has_bias<K>(b_part))
        terms.bias = *k.bias(b_part).at(tile.batch, tile.row<Side>(offset));
    }
    return terms;
  }

  Terms left_[2 * K::kMmaTiles], right_[kPerThread];
};

// One or two neighbours in a row of the output. Opening it reads what they hold, if that is added to.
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

  KJ_FN void store(const K& k, float first, float last) const {
    if constexpr (K::kAccumulate) first += held[0], last += held[1];
    const auto pack = make_pack<typename K::Out>([&](int i) { return i == 0 ? first : last; });
    store_pack<kWidth, kRun>(to, k.out().stride[2], count, pack);
  }
};

// Straight from the registers: for any strides, type and edge.
template <class K>
KJ_FN void store_mma_tile(const K& k, const Tile& tile, const Sums<K>& sums, int mma_tile) {
  constexpr int kRun = K::kSwap ? 1 : 2;
  constexpr int kCount = Sums<K>::kCount / (K::kGated ? 2 : 1);
  constexpr int kBatch = lesser(kCount & -kCount, 16);  // Their loads are in flight together.
  const auto out = k.out();
  const int m = tile.m + (K::kSwap ? sums.right(0) : sums.left(mma_tile, 0));
  const int n = tile.n + column_of<K>(K::kSwap ? sums.left(mma_tile, 0) : sums.right(0));
  auto* corner = out.at(tile.batch, m, n);
  const int rows_left = tile.m_end - m, cols_left = tile.n_end - n;
#pragma unroll
  for (int first = 0; first < kCount; first += kBatch) {
    OutRun<K, kRun> runs[kBatch / kRun];
#pragma unroll
    for (int i = 0; i < kBatch; i += kRun) {
      const int sum = first_sum_of<K>(first + i);
      const int left = sum / 2 % 2 * 8, right = sum / 4 * 8 + sum % 2;  // From the thread's first sum.
      const int row = K::kSwap ? right : left, col = column_of<K>(K::kSwap ? left : right);
      runs[i / kRun].open(k, corner + row * out.stride[1] + col * out.stride[2],
                          row < rows_left ? cols_left - col : 0);
    }
#pragma unroll
    for (int i = 0; i < kBatch; i += kRun) {
      runs[i / kRun].store(k, result(k, tile, sums, mma_tile, first + i),
                           result(k, tile, sums, mma_tile, first + i + kRun - 1));
    }
  }
}
