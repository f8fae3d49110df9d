#pragma once

// The tokens in each tile of a GEMM. The host sizes TMA's boxes by it, so the kernel and the host share this.
struct TileHeight {
  int most, least;  // Multiples of 8.
  int abreast;      // Tiles of different rows in a cluster.

  // As few as take no more clusters than `most` would.
  constexpr int at(unsigned rows) const {
    if (least == most || rows == 0) return most;
    const unsigned tiles = (rows + most * abreast - 1) / (most * abreast) * abreast;
    const int even = int((rows + 8 * tiles - 1) / (8 * tiles) * 8);
    return even > least ? even : least;
  }
};
