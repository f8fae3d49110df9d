#pragma once

#include "cuda/gemm_wgmma_shared.cuh"

// Stores 16-bit output by TMA, which goes on while the next tile is summed. Each warp has a ring of panels
// of its own, 16 rows by K::kPanel columns, so that no warp waits for another.
template <class K>
struct PanelStore {
  u32 next = 0;

  KJ_FN void store(const K& k, WgmmaShared<K>& shared, const Tile& tile, const Sums<K>& sums, int slab) {
    const u32 lane = threadIdx.x % 32, warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
    const int m = tile.m + __shfl_sync(kAllLanes, sums.left(slab, 0), 0);
    if (m >= tile.m_end) return;
    // TMA clips at the edge of the tensor, but not at that of a group.
    if (K::kGroups != Groups::none && m + 16 > tile.m_end) return store_slab(k, tile, sums, slab);

#pragma unroll
    for (int column = 0; column < K::kTileN; column += K::kPanel) {
      const u32 panel = shared_address(shared.panels) + (warp * K::kPanels + next) * shared.kPanelBytes;
      next = (next + 1) % K::kPanels;
      wait_for_stores<K::kPanels - 1>();
      __syncwarp();
#pragma unroll
      for (int c = 0; c < K::kPanel; c += 16) {
        const float* v = &sums.value[slab][(column + c) / 2];
        const auto pair = [&](int i) { return narrow_pair<typename K::Out>(v[i], v[i + 1]); };
        const u32 offset = (lane % 16 * K::kPanel + c + lane / 16 * 8) * 2;
        store_matrices(panel + swizzled<K::kPanel * 2>(offset), pair(0), pair(2), pair(4), pair(6));
      }
      fence_async_proxy();
      __syncwarp();
      if (elected())
        store_box(k.out_map, tile.n + column, m, K::kGroups == Groups::stacked ? 0 : tile.batch, panel);
    }
  }
};

// Adds up a tile whose K was split over the cluster, in rank order, so that the bits never vary. Each block
// sums and stores a share. The producers join both cluster barriers, which keeps them out of the stages.
template <class K>
KJ_FN void reduce_and_store(const K& k, WgmmaShared<K>& shared, const Tile& tile, Sums<K>& sums) {
  constexpr int kConsumers = 128 * K::kTeamWarpgroups, kRuns = K::kTileN / 4;
  sync_threads(kDrainedBarrier, kConsumers);
  sums.for_each([&](float sum, int slab, int i) {
    (K::kSwap ? shared.partials[sums.right(i)][sums.left(slab, i)]
              : shared.partials[sums.left(slab, i)][sums.right(i)]) = sum;
  });
  publish_shared();
  cluster_sync();

  // Several runs at a time, since a load from a peer takes some 200 cycles.
  constexpr int kStride = K::kSplit * kConsumers;
  constexpr int kHeld = clamp((K::kTileM * kRuns + kStride - 1) / kStride, 1, 12 / K::kSplit);
  const u32 runs = min(tile.m_end - tile.m, K::kTileM) * kRuns;
#pragma unroll 1
  for (u32 first = TileWalk<K>::rank() * kConsumers + threadIdx.x; first < runs; first += kHeld * kStride) {
    float total[kHeld][4] = {};
#pragma unroll
    for (int h = 0; h < kHeld; ++h) {
      const u32 run = min(first + h * kStride, runs - 1);
#pragma unroll
      for (int rank = 0; rank < K::kSplit; ++rank) {
        const float4 part =
            load_from_peer(shared_address(&shared.partials[run / kRuns][run % kRuns * 4]), rank);
        total[h][0] += part.x, total[h][1] += part.y, total[h][2] += part.z, total[h][3] += part.w;
      }
    }
#pragma unroll
    for (int h = 0; h < kHeld; ++h) {
      const u32 run = first + h * kStride;
      const int n = tile.n + run % kRuns * 4;
      OutRun<K, 4> out;
      out.open(k, k.out().at(tile.batch, tile.m + run / kRuns, n), run < runs ? tile.n_end - n : 0);
      out.store(k, total[h]);
    }
  }
  cluster_sync();
}
