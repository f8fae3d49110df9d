#pragma once

#include "base/cuda/shared_memory.cuh"
#include "base/formats.hpp"

// One wrapper for each Hopper instruction. Addresses in shared memory are 32-bit (shared_address).

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// True in one lane of a converged warp, always the same one.
KJ_FN bool elected() {
  u32 chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(chosen));
  return chosen;
}

// A whole warpgroup gives registers back to the block's pool, or takes them from it.
template <int kCount>
KJ_FN void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
KJ_FN void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Clusters

KJ_FN u32 in_peer(u32 address, u32 rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Four floats, which count towards the bytes that the peer's barrier expects. Both addresses are in_peer's.
KJ_FN void send_to_peer(u32 to, const float* v, u32 barrier) {
  asm volatile(
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [%0], {%2, %3, %4, %5}, [%1];" ::"r"(
          to),
      "r"(barrier), "r"(bits_of(v[0])), "r"(bits_of(v[1])), "r"(bits_of(v[2])), "r"(bits_of(v[3]))
      : "memory");
}

KJ_FN void send_to_peer(u32 to, float value, u32 barrier) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %2, [%1];" ::"r"(to),
               "r"(barrier), "r"(bits_of(value))
               : "memory");
}

// A word that is its own signal: it orders no other access. kInCluster sends it to the block of that rank.
template <bool kInCluster>
KJ_FN void post_word(u32 address, u32 rank, u32 word) {
  if constexpr (kInCluster) {
    asm volatile("st.relaxed.cluster.shared::cluster.u32 [%0], %1;" ::"r"(in_peer(address, rank)), "r"(word));
  } else {
    asm volatile("st.relaxed.cta.shared::cta.u32 [%0], %1;" ::"r"(address), "r"(word));
  }
}

KJ_FN u32 load_posted(u32 address) {
  random_delay();
  u32 word;
  asm volatile("ld.relaxed.cluster.shared::cta.u32 %0, [%1];" : "=r"(word) : "r"(address));
  return word;
}

// Among the threads that have not exited. It publishes no stores: the default would wait for all global ones.
KJ_FN void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
KJ_FN void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Barriers in shared memory

KJ_FN void init_barrier(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

KJ_FN void publish_barriers() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

KJ_FN void wait_barrier(u32 barrier, u32 parity) {
  asm volatile(
      "{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again;}" ::"r"(
          barrier),
      "r"(parity)
      : "memory");
  random_delay();
}

// Never blocks.
KJ_FN bool has_completed(u32 barrier, u32 parity) {
  u32 done;
  asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p;}"
               : "=r"(done)
               : "r"(barrier), "r"(parity)
               : "memory");
  return done;
}

KJ_FN void arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

KJ_FN void arrive_in_peer(u32 barrier, u32 rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_peer(barrier, rank)) : "memory");
}

KJ_FN void arrive_expecting(u32 barrier, u32 bytes) {
  random_delay();
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// When this thread's copy_async calls have landed.
KJ_FN void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

// The tensor memory accelerator

constexpr u64 kEvictNormal = 0x1000000000000000, kEvictFirst = 0x12f0000000000000;

KJ_FN void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Between ordinary accesses to shared memory and those of TMA or the tensor cores.
KJ_FN void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Where a box begins. A map of rank 5 has two more axes before its columns, which the box covers whole.
struct Box {
  const TensorMap& map;
  int column, row, batch;
};

#define KJ_LOAD_BOX(multicast, ranks_operand, rank, coordinates)                                             \
  asm volatile("cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes" multicast \
               ".L2::cache_hint [%0], [%1, {" coordinates "}], [%5], " ranks_operand "%7;" ::"r"(to),        \
               "l"(&box.map), "r"(box.column), "r"(box.row), "r"(box.batch), "r"(barrier), "h"(ranks),       \
               "l"(policy), "r"(0)                                                                           \
               : "memory")

// In a multicast, data and completion reach the same offsets in each block whose rank has a bit in `ranks`.
template <int kRank, bool kMulticast>
KJ_FN void load_box(u32 to, const Box& box, u32 barrier, u16 ranks, u64 policy) {
  if constexpr (kMulticast && kRank == 3) {
    KJ_LOAD_BOX(".multicast::cluster", "%6, ", "3d", "%2, %3, %4");
  } else if constexpr (kMulticast) {
    KJ_LOAD_BOX(".multicast::cluster", "%6, ", "5d", "%2, %8, %8, %3, %4");
  } else if constexpr (kRank == 3) {
    KJ_LOAD_BOX("", "", "3d", "%2, %3, %4");
  } else {
    KJ_LOAD_BOX("", "", "5d", "%2, %8, %8, %3, %4");
  }
}

// With all five coordinates, innermost first.
KJ_FN void load_box_at(u32 to, const TensorMap& map, const int (&at)[5], u32 barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
      "[%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(to),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(barrier), "l"(policy)
      : "memory");
}

// Both addresses and the size are multiples of 16.
KJ_FN void load_bytes(u32 to, const void* from, u32 bytes, u32 barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier)
      : "memory");
}

KJ_FN void load_bytes(u32 to, const void* from, u32 bytes, u32 barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], "
      "%4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

// kAdd adds to what is there, in the map's type.
template <bool kAdd>
KJ_FN void store_box(const Box& box, u32 from) {
  if constexpr (kAdd) {
    asm volatile(
        "cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(
            &box.map),
        "r"(box.column), "r"(box.row), "r"(box.batch), "r"(from)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&box.map),
        "r"(box.column), "r"(box.row), "r"(box.batch), "r"(from)
        : "memory");
  }
}

KJ_FN void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until the boxes that this thread has committed have left shared memory.
KJ_FN void wait_for_stores() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

KJ_FN void store_matrices(u32 address, const u32* words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// One, two or four matrices of 8 by 8. Each of their first lanes names where a column goes, as a row.
template <int kCount>
KJ_FN void store_transposed(u32 address, const u32* words) {
  if constexpr (kCount == 1) {
    asm volatile("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};" ::"r"(address), "r"(words[0])
                 : "memory");
  } else if constexpr (kCount == 4) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(address),
                 "r"(words[0]), "r"(words[1])
                 : "memory");
  }
}

KJ_FN void store_pair(u32 address, const u32* words) {
  asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(words[0]), "r"(words[1]) : "memory");
}
