#pragma once

#include "gemm/cuda/gemm_wgmma_shared.cuh"

// Stores the output by TMA, which goes on while the next tile is summed. A panel is one box of that, staged
// in shared memory. A tile goes through K::kPanels of them in rounds. All SMs finish their tiles together,
// and L2 then takes microseconds over each round: so with K::kDeferStore the last one stays in registers
// until the next tile is half done.
//
// A warp holds 16 rows of the output, and has panels of its own, so that it waits for no other. Swapped, it
// holds 16 columns, and K::kPanelWarps share a panel to make its rows longer.
template <class K>
class PanelStore {
 public:
  KJ_FN PanelStore(const K& k, WgmmaShared<K>& shared) : k(k), shared(shared) {}

  KJ_FN void store(const Tile& finished, const Sums<K>& sums) {
    tile = finished;
    const int left = __shfl_sync(kAllLanes, sums.left(0, 0), 0) / (16 * kWarps) * (16 * kWarps);
    K::kSwap ? tile.n += left / kTerms : tile.m += left;
#pragma unroll
    for (int first = 0; first < kCount; first += K::kPanels) {
#pragma unroll
      for (int i = 0; i < lesser(K::kPanels, kCount - first) * kWords; ++i) {
        const int panel = first + i / kWords;
        round[i] = word_of(finished, sums, panel / kPerMmaTile, panel % kPerMmaTile * kWords + i % kWords);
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
  using Out = typename K::Out;
  static constexpr int kWarps = K::kPanelWarps, kRows = K::kPanelRows, kColumns = K::kPanelColumns;
  static constexpr int kPitch = kColumns * sizeof(Out), kBytes = kRows * kPitch;
  static constexpr int kTerms = K::kTileN / kTileColumns<K>;  // Rows of b for each column.
  static constexpr int kPerMmaTile = K::kSwap ? K::kTileM / kRows : kTileColumns<K> / kColumns;
  static constexpr int kCount = K::kMmaTiles * kPerMmaTile;
  static constexpr int kLastRound = (kCount - 1) / greater(K::kPanels, 1) * K::kPanels;
  static constexpr int kWords = kBytes / 4 / (32 * kWarps);  // Of a panel, in each lane.

  KJ_FN u32 word_of(const Tile& whole, const Sums<K>& sums, int mma_tile, int i) const {
    if constexpr (sizeof(Out) == 4) {
      return bits_of(result(k, whole, sums, mma_tile, i));
    } else {
      return narrow_pair<Out>(result(k, whole, sums, mma_tile, 2 * i),
                              result(k, whole, sums, mma_tile, 2 * i + 1));
    }
  }

  KJ_FN int row_of(int panel) const {
    return tile.m + (K::kSwap ? panel % kPerMmaTile * kRows : panel / kPerMmaTile * 64);
  }
  KJ_FN int column_of(int panel) const {
    return tile.n + (K::kSwap ? panel / kPerMmaTile * 64 / kTerms : panel % kPerMmaTile * kColumns);
  }

  // The rows that a tile shrinks by belong to the next one, so its last panel has a shorter box.
  KJ_FN const TensorMap& map_of([[maybe_unused]] int panel) const {
    if constexpr (K::kSpareEights > 0) {
      if (panel % kPerMmaTile == kPerMmaTile - 1) return k.out_last;
    }
    return k.out_map;
  }

  // TMA clips at the edge of the tensor, but not at that of a group.
  KJ_FN bool by_tma(int panel) const {
    return row_of(panel) + (K::kGroups == Groups::none ? 1 : kRows) <= tile.m_end;
  }

  KJ_FN static void sync() { kWarps == 1 ? __syncwarp() : sync_warpgroup(); }

  KJ_FN static void fill(u32 panel, const u32* words) {
    const u32 lane = threadIdx.x % 32;
    const auto at = [&](u32 row, u32 column) {
      return panel + swizzled<kPitch>(row * kPitch + column * sizeof(Out));
    };
    if constexpr (K::kSwap) {
      constexpr int kAcross = 2 / kTerms;  // Matrices of 8 by 8 in a warp's columns.
      const u32 column = (threadIdx.x / 32 % kWarps * kAcross + lane / 8 % kAcross) * 8;
#pragma unroll
      for (int i = 0; i < kWords; i += kAcross)
        store_transposed<kAcross>(at(lane % 8, column) + i / kAcross * 8 * kPitch, &words[i]);
    } else if constexpr (sizeof(Out) == 2) {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) store_matrices(at(lane % 16, i * 4 + lane / 16 * 8), &words[i]);
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += 2)
        store_pair(at(lane / 4 + i % 4 * 4, i / 4 * 8 + lane % 4 * 2), &words[i]);
    }
  }

  KJ_FN void copy_last_rows(int panel, const u8* from) const {
#pragma unroll 1
    for (u32 at = threadIdx.x % (32 * kWarps) * 16; row_of(panel) + int(at / kPitch) < tile.m_end;
         at += 32 * kWarps * 16) {
      const int column = column_of(panel) + at % kPitch / sizeof(Out);
      if (column >= tile.n_end) return;
      *reinterpret_cast<uint4*>(k.out().at(tile.batch, row_of(panel) + at / kPitch, column)) =
          *reinterpret_cast<const uint4*>(from + swizzled<kPitch>(at));
    }
  }

  KJ_FN void send(int first) const {
    const u32 warp = warp_index();
    const u8* mine = shared.panels + warp / kWarps * K::kPanels * kBytes;
    const u32 panels = shared_address(mine);
    const int count = lesser(K::kPanels, kCount - first);
    wait_for_stores();
    sync();
#pragma unroll
    for (int i = 0; i < count; ++i) fill(panels + i * kBytes, &round[i * kWords]);
    fence_async_proxy();
    sync();
    if (K::kGroups != Groups::none && row_of(kCount - 1) + kRows > tile.m_end) {
#pragma unroll 1
      for (int i = 0; i < count; ++i) {
        if (!by_tma(first + i)) copy_last_rows(first + i, mine + i * kBytes);
      }
      __syncwarp();
    }
    if (warp % kWarps == 0 && elected()) issue(first, count, panels);
    __syncwarp();  // Or ptxas may take the next tile's loop for divergent, and keep no descriptor uniform.
  }

  KJ_FN void issue(int first, int count, u32 panels) const {
#pragma unroll
    for (int i = 0; i < count; ++i) {
      if (!by_tma(first + i)) continue;
      if (kHasSeams<K> && column_of(first + i) >= tile.n_end) continue;  // No panel lies across a seam.
      store_box<K::kAccumulate>({map_of(first + i), column_of(first + i), row_of(first + i),
                                 K::kGroups == Groups::stacked ? 0 : int(tile.batch)},
                                panels + i * kBytes);
    }
    commit_stores();
  }

  const K& k;
  WgmmaShared<K>& shared;
  Tile tile;  // With its corner at this warp's first panel.
  u32 round[greater(K::kPanels * kWords, 1)];
  bool deferred = false;
};
