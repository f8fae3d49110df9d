#pragma once

#include "kv/cuda/kv_share.cuh"

// load_pack and store_pack are for global memory. These move the first kCount elements of a pack from
// shared memory that is aligned to their size, and to shared memory that is aligned to that or to a word.
template <int kCount, class T>
KJ_FN Pack<T> load_shared(const T* from) {
  constexpr int kBytes = kCount * sizeof(T);
  Pack<T> pack{};
  if constexpr (kBytes == 2) {
    pack.word[0] = from->bits;
  } else {
    struct alignas(lesser(kBytes, 16)) Words {
      u32 word[kBytes / 4];
    } const words = *reinterpret_cast<const Words*>(from);
#pragma unroll
    for (int w = 0; w < kBytes / 4; ++w) pack.word[w] = words.word[w];
  }
  return pack;
}

template <int kCount, class T>
KJ_FN void store_shared(T* to, const Pack<T>& pack) {
  constexpr int kBytes = kCount * sizeof(T);
  if constexpr (kBytes == 1) *reinterpret_cast<u8*>(to) = pack.word[0];
  if constexpr (kBytes == 2) *reinterpret_cast<u16*>(to) = pack.word[0];
#pragma unroll
  for (int w = 0; w < kBytes / 4; ++w) reinterpret_cast<u32*>(to)[w] = pack.word[w];
}

// A row is one head of one token. A lane's rows wait in shared memory, where they arrive by cp.async: loads
// in flight then take no registers, and the loop that uses them needs no unrolling. A lane reads back only
// what it has fetched itself, so no barrier is involved.
template <class P>
struct Inbox {
  using In = typename P::In;
  static constexpr int kBytes = P::kInWidth * sizeof(In);  // Of one copy.

  In* first;

  KJ_FN explicit Inbox(void* memory) : first(static_cast<In*>(memory) + threadIdx.x % 32 * P::kRun) {}
  KJ_FN In* at(int row, int run) const { return first + (row * Share<P>::kRuns + run) * 32 * P::kRun; }

  KJ_FN void fetch(int row, const In* head, i64 stride, const Share<P>& share) const {
#pragma unroll
    for (int r = 0; r < share.kRuns; ++r) {
      if (share.count[r] == 0) continue;
#pragma unroll
      for (int i = 0; i < P::kRun; i += P::kInWidth)
        copy(at(row, r) + i, head + (share.channel[r] + i) * stride);
    }
  }

  KJ_FN void wait() const { asm volatile("cp.async.wait_all;" ::: "memory"); }

 private:
  // Only copies of 16 bytes can pass L1 by, and there are none below 4.
  static KJ_FN void copy(In* to, const In* from) {
    const u32 address = __cvta_generic_to_shared(to);
    if constexpr (kBytes == 16) {
      asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from) : "memory");
    } else if constexpr (kBytes >= 4) {
      asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(from), "n"(kBytes)
                   : "memory");
    } else {
      *to = *from;
    }
  }
};

// A lane's share of one row, in registers.
template <class P>
struct Row {
  using In = typename P::In;

  Pack<In> runs[Share<P>::kRuns];

  KJ_FN Row(const Inbox<P>& inbox, int row, const Share<P>& share) {
#pragma unroll
    for (int r = 0; r < share.kRuns; ++r)
      runs[r] = share.count[r] != 0 ? load_shared<P::kRun>(inbox.at(row, r)) : Pack<In>{};
  }

  // This and amax() must be called by every lane of the warp.
  KJ_FN void transform(const Norm<P>& norm, const Rope<P>& rope) {
    Channels<P> x;
#pragma unroll
    for (int r = 0; r < Share<P>::kRuns; ++r) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) x[r][i] = runs[r][i];
    }
    if constexpr (P::kNorm) norm.apply(x);
    if constexpr (P::kRope) rope.apply(x);
#pragma unroll
    for (int r = 0; r < Share<P>::kRuns; ++r) runs[r] = make_pack<In>([&](int i) { return x[r][i]; });
  }

  KJ_FN float amax() const {
    Pack<In> largest{};
#pragma unroll
    for (const auto& run : runs) keep_larger(largest, run);
    return group_max<P::kGroup, 32>(pack_amax(largest));
  }

  template <class Code>
  KJ_FN Pack<Code> codes(int r, float factor) const {
    if constexpr (kSame<In, Code>) {
      return runs[r];
    } else {
      return make_pack<Code>([&](int i) { return scaled<P>(runs[r][i], factor); });
    }
  }
};
