#pragma once

#include "cuda/gemm_wgmma_shared.cuh"

// Stores 16-bit output by TMA, which goes on while the next tile is summed. Each warp has K::kPanels panels
// of its own, 16 rows by K::kPanel columns, so that no warp waits for another. A tile goes through them in
// rounds. All SMs finish their tiles together, and L2 then takes microseconds over each round: so with
// K::kDeferStore the last one stays in registers until the next tile is half done.
template <class K>
class PanelStore {
 public:
  KJ_FN PanelStore(const K& k, WgmmaShared<K>& shared) : k(k), shared(shared) {}

  KJ_FN void store(const Tile& finished, const Sums<K>& sums) {
    tile = finished;
    tile.m += __shfl_sync(kAllLanes, sums.left(0, 0), 0);
#pragma unroll
    for (int first = 0; first < kCount; first += K::kPanels) {
#pragma unroll
      for (int i = 0; i < lesser(K::kPanels, kCount - first) * kWords; ++i) {
        const int panel = first + i / kWords, at = (panel % kAcross * kWords + i % kWords) * 2;
        round[i] = narrow_pair<typename K::Out>(result(sums, panel / kAcross, at),
                                                result(sums, panel / kAcross, at + 1));
      }
      if (!K::kDeferStore || first != kLastRound) send(first);
    }
    deferred = K::kDeferStore;
  }

  KJ_FN void send_deferred() {
    if (K::kDeferStore && deferred) send(kLastRound);
    deferred = false;
  }

 private:
  static constexpr int kAcross = kTileColumns<K> / K::kPanel, kCount = K::kSlabs * kAcross;
  static constexpr int kLastRound = (kCount - 1) / greater(K::kPanels, 1) * K::kPanels;
  static constexpr int kWords = K::kPanel / 4;  // Of a panel, in each lane.

  KJ_FN int row_of(int panel) const { return tile.m + panel / kAcross * 64; }
  KJ_FN int column_of(int panel) const { return tile.n + panel % kAcross * K::kPanel; }

  // TMA clips at the edge of the tensor, but not at that of a group.
  KJ_FN bool by_tma(int panel) const {
    return row_of(panel) + (K::kGroups == Groups::none ? 1 : 16) <= tile.m_end;
  }

  KJ_FN void copy_last_rows(int panel, const u8* from) const {
#pragma unroll 1
    for (u32 at = threadIdx.x % 32 * 8; row_of(panel) + int(at / K::kPanel) < tile.m_end; at += 32 * 8) {
      const int column = column_of(panel) + at % K::kPanel;
      if (column >= tile.n_end) return;
      *reinterpret_cast<uint4*>(k.out().at(tile.batch, row_of(panel) + at / K::kPanel, column)) =
          *reinterpret_cast<const uint4*>(from + swizzled<K::kPanel * 2>(at * 2));
    }
  }

  KJ_FN void send(int first) const {
    const u32 lane = threadIdx.x % 32, warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
    const u8* mine = shared.panels + warp * K::kPanels * shared.kPanelBytes;
    const u32 panels = shared_address(mine);
    const int count = lesser(K::kPanels, kCount - first);
    wait_for_stores();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < count * kWords; i += 4) {
      const u32 offset = (lane % 16 * K::kPanel + i % kWords * 4 + lane / 16 * 8) * 2;
      store_matrices(panels + i / kWords * shared.kPanelBytes + swizzled<K::kPanel * 2>(offset), &round[i]);
    }
    fence_async_proxy();
    __syncwarp();
    if (K::kGroups != Groups::none && !by_tma(first + count - 1)) {
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        if (!by_tma(first + i)) copy_last_rows(first + i, mine + i * shared.kPanelBytes);
      }
      __syncwarp();
    }
    if (!elected()) return;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if (!by_tma(first + i)) continue;
      store_box(k.out_map, column_of(first + i), row_of(first + i),
                K::kGroups == Groups::stacked ? 0 : tile.batch, panels + i * shared.kPanelBytes);
    }
    commit_stores();
  }

  const K& k;
  WgmmaShared<K>& shared;
  Tile tile;  // With m at this warp's first row.
  u32 round[greater(K::kPanels, 1) * kWords];
  bool deferred = false;
};
