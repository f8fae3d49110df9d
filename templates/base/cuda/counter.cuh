#pragma once

#include "base/base.hpp"

// A counter that belongs to one launch, by which its blocks share out their work.
//
// The host cannot hand one out: copies of a captured graph have the same arguments, and may run at once. So
// the blocks find theirs by the number that the GPU gives each running grid. That number picks a pair of
// counters in the context's table, and the first block to come claims one of the two with the rest of it.
template <u32 kPairs>
class LaunchCounter {
 public:
  // For one thread of each party. It touches nothing of the previous kernel's, and so need not wait for it.
  KJ_FN void join(void* table) {
    u64 grid;
    asm("mov.u64 %0, %%gridid;" : "=l"(grid));
    pair = static_cast<Pair*>(table) + grid % kPairs;
    const u32 own = u32(grid / kPairs) | 1U << 31;
    // It goes round again only after a collision, and waits only while two other launches hold the pair.
    for (u64 seen = 0; true;) {
      side = seen >> 32 == own || (u32(seen) != own && u32(seen) != 0);
      const u32 owner = seen >> 32 * side;
      if (owner == own) return;
      const u64 wanted = owner == 0 ? seen | u64(own) << 32 * side : seen;
      u64 found;
      asm volatile("atom.acquire.gpu.global.cas.b64 %0, [%1], %2, %3;"
                   : "=l"(found)
                   : "l"(&pair->owners), "l"(seen), "l"(wanted)
                   : "memory");
      seen = found == seen ? wanted : found;
    }
  }

  // 0, 1, 2 and so on, over all parties.
  KJ_FN u32 draw() const { return atomicAdd(&pair->counters[side], 1ULL); }

  // The high word counts the parties that have left. The last one clears the counter and gives it up.
  KJ_FN void leave(u32 parties) const {
    if (atomicAdd(&pair->counters[side], 1ULL << 32) >> 32 != parties - 1) return;
    atomicExch(&pair->counters[side], 0ULL);
    asm volatile("red.release.gpu.global.and.b64 [%0], %1;" ::"l"(&pair->owners),
                 "l"(0xffffffff00000000 >> 32 * side)
                 : "memory");
  }

 private:
  struct alignas(32) Pair {
    u64 owners;  // A word for each counter: 0 if it is free.
    u64 counters[2];
  };

  Pair* pair = nullptr;
  u32 side = 0;
};
