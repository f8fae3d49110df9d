#pragma once

// The tokens in each tile of a GEMM. The host sizes TMA's boxes by it, so the kernel and the host share this.
struct TileHeight {
  int most, least;  // Multiples of 8.
  int cluster_m;

  // The least height that covers `rows` with no more clusters than `most` takes. The host has no KJ_FN, and
  // NVRTC takes a constexpr function for both.
  constexpr int at(unsigned rows) const {
    if (least == most || rows == 0) return most;
    const unsigned tiles = (rows + most * cluster_m - 1) / (most * cluster_m) * cluster_m;
    const int even = int((rows + 8 * tiles - 1) / (8 * tiles) * 8);
    return even > least ? even : least;
  }
};
