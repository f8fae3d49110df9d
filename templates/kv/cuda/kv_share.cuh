#pragma once

#include "base/cuda/grid.cuh"
#include "base/cuda/pack.cuh"
#include "kv/kv_transform.hpp"

// One lane's share of a head, and the norm and RoPE on it.
//
// A head is cut into runs of P::kRun channels, and runs are coupled into duos that P::kGroup lanes take in
// turn. Both channels of a RoPE pair lie in one duo, so rotating needs no exchange between lanes, and a lane
// writes only what it has read, which makes updating in place safe. For D = 128 and R = 64:
//
//   run          0  1  2  3  4  5  6  7 | 8  9 10 11 12 13 14 15
//   lane, NeoX   0  1  2  3  0  1  2  3 | 4  5  6  7  4  5  6  7
//   lane, GPT-J  0  0  1  1  2  2  3  3 | 4  5  6  7  4  5  6  7
template <class P>
struct Share {
  static constexpr int kRuns = 2 * P::kDuos;
  static constexpr int kRotatingDuos = P::kPairs / P::kRun;
  static constexpr int kPassingRuns = P::kChannels / P::kRun - 2 * kRotatingDuos;
  static constexpr int kPassingDuos = (kPassingRuns + 1) / 2;

  int channel[kRuns];  // The first of each run.
  int count[kRuns];    // P::kRun, or 0 for a run past the head's end.

  static KJ_FN int duo(int d) { return d * P::kGroup + threadIdx.x % P::kGroup; }

  KJ_FN Share() {
#pragma unroll
    for (int r = 0; r < kRuns; ++r) {
      const int index = duo(r / 2), side = r % 2;
      const int turning = P::kNeox ? index + side * kRotatingDuos : 2 * index + side;
      const int passing = (index - kRotatingDuos + side * kPassingDuos) * P::kRun;
      channel[r] = index < kRotatingDuos     ? P::kRopeBegin + turning * P::kRun
                   : passing < P::kRopeBegin ? passing
                                             : passing + 2 * P::kPairs;
      count[r] = index < kRotatingDuos + kPassingDuos && channel[r] < P::kChannels ? P::kRun : 0;
    }
  }
};

template <class P>
using Channels = float[Share<P>::kRuns][kPack];

template <class P>
struct Norm {
  Channels<P> gain;
  bool covers[Share<P>::kRuns];

  // Weights are read one by one, since they need not be aligned. L1 serves them.
  template <class Weight>
  KJ_FN void load_gains(const View<Weight, 1>& weight, const Share<P>& share) {
#pragma unroll
    for (int r = 0; r < share.kRuns; ++r) {
      const int channel = share.channel[r];
      covers[r] = share.count[r] != 0 && channel >= P::kNormBegin && channel < P::kNormEnd;
      const Weight* first = weight.at(covers[r] ? channel - P::kNormBegin : 0);
#pragma unroll
      for (int i = 0; i < P::kRun; ++i) {
        const float loaded = gain_of<P>(widen(first[i * weight.stride[0]]));
        gain[r][i] = covers[r] ? loaded : 1;
      }
    }
  }

  // Every lane of the warp must call it.
  KJ_FN void apply(Channels<P>& x) const {
    float sum = 0;
#pragma unroll
    for (int r = 0; r < Share<P>::kRuns; ++r) {
      float squares = 0;
#pragma unroll
      for (int i = 0; i < P::kRun; ++i) squares = fused(x[r][i], x[r][i], squares);
      if (covers[r]) sum += squares;
    }
#pragma unroll
    for (int mask = P::kGroup / 2; mask > 0; mask /= 2) sum += __shfl_xor_sync(kAllLanes, sum, mask);
    const float factor = inverse_rms<P>(sum);
#pragma unroll
    for (int r = 0; r < Share<P>::kRuns; ++r) {
#pragma unroll
      for (int i = 0; i < P::kRun; ++i) x[r][i] = x[r][i] * (covers[r] ? factor : 1) * gain[r][i];
    }
  }
};

// Built in two steps, so that other loads can be issued while the positions are on their way.
template <class P>
struct Rope {
  i64 position[P::kAxes];
  float cos[P::kDuos][kPack], sin[P::kDuos][kPack];

  static KJ_FN bool rotates(int d) { return Share<P>::duo(d) < Share<P>::kRotatingDuos; }

  KJ_FN Rope(const P& part, i64 token) {
    if constexpr (P::kRope) {
#pragma unroll
      for (int axis = 0; axis < P::kAxes; ++axis) position[axis] = *part.positions().at(axis, token);
    }
  }

  KJ_FN void load_angles(const P& part) {
    const auto table = part.cos_sin();
#pragma unroll
    for (int d = 0; d < P::kDuos; ++d) {
      const int first = Share<P>::duo(d) * P::kRun;
#pragma unroll
      for (int axis = 0; axis < P::kAxes; ++axis) {
        const int count = rotates(d) && in_table(part, position[axis]) ? P::kRun : 0;
        const auto* row = table.at(position[axis], first);
        const auto cosines = load_pack<P::kTableWidth>(row, table.stride[1], count);
        const auto sines =
            load_pack<P::kTableWidth>(row + P::kPairs * table.stride[1], table.stride[1], count);
#pragma unroll
        for (int i = 0; i < P::kRun; ++i) {
          if (axis == 0 || axis == axis_of<P>(first + i)) cos[d][i] = cosines[i], sin[d][i] = sines[i];
        }
      }
    }
  }

  KJ_FN void apply(Channels<P>& x) const {
#pragma unroll
    for (int d = 0; d < P::kDuos; ++d) {
      if (!rotates(d)) continue;
#pragma unroll
      for (int i = 0; i < P::kRun; ++i) {
        const int a = P::kNeox ? i : 2 * i, b = a + (P::kNeox ? P::kRun : 1);  // Within the duo.
        rotate(x[2 * d + a / P::kRun][a % P::kRun], x[2 * d + b / P::kRun][b % P::kRun], cos[d][i],
               sin[d][i]);
      }
    }
  }
};
