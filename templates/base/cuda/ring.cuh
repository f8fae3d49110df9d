#pragma once

#include "base/cuda/hopper.cuh"
#include "base/cuda/wgmma.cuh"

// A ring of stages in shared memory, which producers fill and consumers drain. A stage is one element of each
// of the kernel's arrays of kStages buffers. Every warp keeps its own position, from one tile to the next.

template <int kStages>
struct RingBarriers {
  u64 full[kStages], empty[kStages];

  // A stage is full after so many arrivals and the bytes that they announce. It is empty again when so many
  // warps have released it, in all the blocks that a multicast writes to.
  KJ_FN void init(u32 stage, u32 arrivals, u32 releases) {
    init_barrier(shared_address(&full[stage]), arrivals);
    init_barrier(shared_address(&empty[stage]), releases);
  }
};

template <int kStages>
class RingPosition {
 public:
  KJ_FN explicit RingPosition(RingBarriers<kStages>& barriers) : barriers(barriers) {}

  KJ_FN void advance() {
    if (++index == kStages) index = 0, phase ^= 1;
  }
  KJ_FN void skip(u32 stages) {
    phase ^= (index + stages) / kStages % 2;
    index = (index + stages) % kStages;
  }

 protected:
  RingBarriers<kStages>& barriers;
  u32 index = 0, phase = 0;
};

template <int kStages>
class RingProducer : public RingPosition<kStages> {
 public:
  using RingPosition<kStages>::RingPosition;

  // Until the stage is empty, which on the first lap it is.
  KJ_FN void acquire() const {
    wait_barrier(shared_address(&this->barriers.empty[this->index]), this->phase ^ 1);
  }

  template <class Buffer>
  KJ_FN Buffer& stage_of(Buffer (&buffers)[kStages]) const {
    return buffers[this->index];
  }

  // The barrier at which the stage's copies arrive.
  KJ_FN u32 full() const { return shared_address(&this->barriers.full[this->index]); }

  // No block may leave while a peer's release is on its way to it. A barrier of the cluster can overtake
  // those.
  KJ_FN void wait_for_releases() {
#pragma unroll 1
    for (int i = 0; i < kStages; ++i, this->advance()) acquire();
  }
};

// Gives a 0 that does not exist until the values that it was shown have arrived.
class Receipt {
 public:
  KJ_FN void add(float loaded) { bits |= bits_of(loaded); }

  KJ_FN u32 take() {
    const u32 result = bits & zero;
    bits = 0;
    return result;
  }

 private:
  u32 bits = 0;
  // No compiler can know that it is, and the shuffle keeps it in a register.
  const u32 zero = __shfl_xor_sync(kAllLanes, blockIdx.y, 1);
};

// What reads the stages: wgmma alone, or the threads' own loads too.
enum class Readers { wgmma, threads };

// With kPeers, as many neighbouring blocks of the cluster fill each other's stages, from `first_peer` on.
template <int kStages, Readers kReaders, u32 kPeers = 1>
class RingConsumer : public RingPosition<kStages> {
 public:
  // A consumer's only way into a stage.
  class Stage {
   public:
    Stage() = default;

    template <class Buffer>
    KJ_FN const Buffer& of(const Buffer (&buffers)[kStages]) const {
      static_assert(kReaders == Readers::threads, "release would not wait for these loads");
      random_traffic();
      return buffers[index];
    }

    template <class Buffer>
    KJ_FN u32 descriptor(const Buffer (&buffers)[kStages]) const {
      return descriptor_address(shared_address(buffers)) + index * u32(sizeof(Buffer) / 16);
    }

   private:
    friend RingConsumer;
    KJ_FN explicit Stage(u32 index) : index(index) {}
    u32 index = 0;
  };

  KJ_FN explicit RingConsumer(RingBarriers<kStages>& barriers, u32 first_peer = 0)
      : RingPosition<kStages>(barriers), first_peer(first_peer) {}

  KJ_FN Stage stage() const { return Stage(this->index); }
  KJ_FN void wait() const { wait_barrier(full(), this->phase); }
  KJ_FN bool has_landed() const { return has_completed(full(), this->phase); }

  // A stage from which this thread's loads have all returned.
  class Finished {
    friend RingConsumer;
    u32 index = 0, zero = 0;
  };

  // After the last load from the stage. An arrival does not wait for loads: they can queue behind the warp's
  // global ones until TMA has filled the stage again. The fence does wait, so it is best placed under a
  // wgmma.
  KJ_FN Finished finish(Stage stage) const {
    if constexpr (kReaders == Readers::threads) fence_async_proxy();
    Finished finished;
    finished.index = stage.index;
    return finished;
  }

  // The same without the fence, for a loop with no time to hide it in. The arrival then depends on `receipt`,
  // which must have had every loaded value that did not go into a wgmma.
  KJ_FN Finished finish(Stage stage, Receipt& receipt) const {
    Finished finished;
    finished.index = stage.index, finished.zero = receipt.take();
    return finished;
  }

  // For a whole warp, once wait_for_mma has covered the instructions that read the stage.
  KJ_FN void release(Finished stage, bool wanted = true) const {
    random_delay();
    const u32 empty = shared_address(&this->barriers.empty[stage.index]) + stage.zero,
              lane = threadIdx.x % 32;
    if (kPeers == 1 && wanted & (lane == 0)) arrive(empty);
    if (kPeers > 1 && wanted & (lane < kPeers)) arrive_in_peer(empty, first_peer + lane);
  }
  KJ_FN void release(Stage stage) const { release(finish(stage)); }

 private:
  KJ_FN u32 full() const { return shared_address(&this->barriers.full[this->index]); }

  const u32 first_peer;
};
